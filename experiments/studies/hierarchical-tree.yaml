# Two decisions in a row against one decision between all classes.
recipe: hierarchical
variants:
  Tree:
  Flat: {tree: null}
contrasts: [[Tree, Flat]]
