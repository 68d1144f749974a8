# How much the papers' random split flatters a model.
recipe: tsrnet
variants:
  Grouped: {split.kind: grouped}
  Random: {split.kind: random}
