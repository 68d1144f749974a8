"""The kinds of stage, and the planning that turns a recipe's stages into steps.

A stage class is found by its `kind` when this folder's modules are imported, so there is no list to extend.
"""
