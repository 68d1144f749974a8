# TSRNet with the settings of Sun et al. 2022, and its random split: a patient can be in more than one split.
split: {kind: random}
balance: false
data: {trim_margins: false}
network:
  backbones: ["ranet:resnet50.tv_in1k"]
stages:
  moco_unlabeled: {kind: moco, images: unlabeled}  # runs only with --unlabeled
  moco_target: {kind: moco, images: train}
  pretrain: {kind: pretrain}  # runs only with --pretrain-data
  finetune: {kind: classifier}
  head: {kind: head, reducer: pca, components: 4, classifier: elm}

profiles:
  cpu:
    data: {image_size: 112}
    stages:
      # In so few steps a key encoder with momentum 0.999 would hardly move.
      moco_unlabeled: {epochs: 2, batch_size: 32, momentum: 0.99}
      moco_target: {epochs: 2, batch_size: 32, momentum: 0.99}
      pretrain: {epochs: 4}
      finetune: {epochs: 10, optimizer: {lr: 2.0e-4}}
  smoke:
    data: {image_size: 32}
    network: {backbones: ["ranet:tiny_resnet"], pretrained: false}
    stages:
      lungs: {kind: segmenter, epochs: 2, steps: 30, size: 32}  # runs only with --lungs
      moco_unlabeled: {epochs: 1, batch_size: 8, hidden: 64}
      moco_target: {epochs: 1, batch_size: 8, hidden: 64}
      pretrain: {epochs: 1, batch_size: 8, optimizer: {lr: 3.0e-3}}
      finetune: {epochs: 2, batch_size: 8, optimizer: {lr: 3.0e-3}}
      head: {hidden: 100}
