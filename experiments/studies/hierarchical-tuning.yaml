# Candidates for the defaults of `hierarchical`, with one small network and no tree. The test set takes no part.
recipe: hierarchical-paper
settings:
  profile: cpu
  data.image_size: 80
  split: {kind: grouped, draw: null, nested: true}
  tree: null
  network.backbones: [resnet50.tv_in1k]
seeds: [0]
stand_ins: {resnet50: resnet18.tv_in1k}
variants:
  Paper:
  AdamW: &adamw
    stages.finetune.optimizer: {name: adamw, lr: 2.0e-4, weight_decay: 1.0e-4, schedule: cosine, warmup: 0.1}
  Upright: &upright
    <<: *adamw
    stages.finetune.augment:
      {min_crop_area: 0.8, rotation: 5, horizontal_flip: 0, vertical_flip: 0, contrast: 0.2, gamma: 1.3, erase: 0.25}
  Standardised: &standardised {<<: *upright, network.view.standardise: true}
  Trimmed: {<<: *standardised, data.image_size: 100, network.view.margin: 0.1}
  Faster: {<<: *standardised, stages.finetune.optimizer.lr: 5.0e-4}
  Averaged: {<<: *standardised, stages.finetune.keep: average}
  Mirror: {<<: *standardised, stages.finetune.augment.horizontal_flip: 0.5, evaluation.mirror: true}
  Larger: {<<: *standardised, data.image_size: 128, stages.finetune.epochs: 3}
