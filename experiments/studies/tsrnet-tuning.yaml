# Candidates for the defaults of `tsrnet`, with a small network. The test patients take no part.
recipe: tsrnet-paper
settings:
  profile: cpu
  data.image_size: 80
  split: {kind: grouped, nested: true}
  stages: {moco_unlabeled: null, moco_target: null, pretrain: null, finetune: {epochs: 6}}
folds: 4
only_folds: [0, 2]
stand_ins: {resnet50: resnet18.tv_in1k}
variants:
  Untuned:
  Averaged: &averaged {stages.finetune.keep: average}
  Standardised: {<<: *averaged, network.view.standardise: true}
  Geometry: {<<: *averaged, stages.finetune.augment: {min_crop_area: 0.4, rotation: 15, erase: 0.3}}
  Intensity: {<<: *averaged, stages.finetune.augment: {contrast: 0.2, gamma: 1.25, blur: 0.5, noise: 0.03}}
  Mirror: {<<: *averaged, evaluation.mirror: true}
  1 component: {<<: *averaged, stages.head.components: 1}
  16 components: &sixteen {<<: *averaged, stages.head.components: 16}
  All features: {<<: *averaged, stages.head.reducer: none}
  Slower: {<<: *sixteen, stages.finetune.optimizer.lr: 7.0e-5}
  Faster: {<<: *sixteen, stages.finetune.optimizer.lr: 5.0e-4}
  Larger: {<<: *sixteen, data.image_size: 128, stages.finetune.epochs: 3}
  SGD: {<<: *sixteen, stages.finetune.optimizer: {name: sgd, lr: 5.0e-3}}
  MoCo at 0.99: {<<: *sixteen, stages.moco_target: {kind: moco, momentum: 0.99}}
  MoCo at 0.999: {<<: *sixteen, stages.moco_target: {kind: moco, momentum: 0.999}}
