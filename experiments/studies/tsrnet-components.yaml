# The number of components, which the TSRNet paper fixes at 4 and leaves open.
recipe: tsrnet-paper
settings:
  split.kind: grouped
  stages: {moco_unlabeled: null, moco_target: null, pretrain: null}  # ImageNet weights alone
variants:
  1 component: {stages.head.components: 1}
  2 components: {stages.head.components: 2}
  4 components: {stages.head.components: 4}
  8 components: {stages.head.components: 8}
  16 components: {stages.head.components: 16}
  All features: {stages.head.reducer: none}
contrasts:
  - [1 component, 4 components]
  - [2 components, 4 components]
  - [8 components, 4 components]
  - [16 components, 4 components]
  - [All features, 4 components]
