# Normal against pneumonia, then COVID against other pneumonia; each decided by ResNet-50 and DenseNet-201 together.
# docs/evidence/papers.md says why it differs from the paper; the study `hierarchical-tuning` compares the choices.
extends: hierarchical-paper
split: {kind: grouped, draw: null}
balance: true
data: {trim_margins: true}
network:
  view: {standardise: true}
stages:
  finetune:
    keep: average
    optimizer: {name: adamw, weight_decay: 1.0e-4, schedule: cosine, warmup: 0.1}
    augment:
      {min_crop_area: 0.8, rotation: 5, horizontal_flip: 0, vertical_flip: 0, contrast: 0.2, gamma: 1.3, erase: 0.25}

profiles:
  cpu:
    data: {image_size: 128}
    stages: {finetune: {optimizer: {lr: 3.0e-4}}}
