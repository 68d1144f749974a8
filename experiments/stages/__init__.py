"""The kinds of stage, one to a file. Each is found by its `kind`; nothing else lists them."""
