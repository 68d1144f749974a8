# A network finetuned from its pretrained weights. Choose it with --network.backbones NAME; see docs/guides/backbones.md.
stages:
  pretrain: {kind: pretrain}  # runs only with --pretrain-data
  finetune: {kind: classifier}

profiles:
  cpu:
    data: {image_size: 112}
    stages:
      pretrain: {epochs: 4}
      finetune: {epochs: 10, optimizer: {lr: 2.0e-4}}
  smoke:
    data: {image_size: 32}
    network: {backbones: [tiny_resnet], pretrained: false}
    stages:
      lungs: {kind: segmenter, epochs: 2, steps: 30, size: 32}  # runs only with --lungs
      pretrain: {epochs: 1, batch_size: 8, optimizer: {lr: 3.0e-3}}
      finetune: {epochs: 2, batch_size: 8, optimizer: {lr: 3.0e-3}}
