# What each choice of `robust` is worth on your data. The folds are nested, so the test set stays unseen.
recipe: robust
settings: {split.nested: true}
folds: 5
variants:
  robust:
  Last block: {network.blocks: []}
  No spread: {network.spread: false}
  All patches: {network.ignore_black: false}
  No copies: {stages.head.copies: 0}
  Standardised lungs: {stages.lungs.standardise: true}
  Whole picture: {lungs: "off"}
