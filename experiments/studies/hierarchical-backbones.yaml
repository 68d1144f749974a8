# Two backbones side by side against each alone.
recipe: hierarchical
variants:
  Dual:
  ResNet-50: {network.backbones: [resnet50.tv_in1k]}
  DenseNet-201: {network.backbones: [densenet201.tv_in1k]}
contrasts:
  - [Dual, ResNet-50]
  - [Dual, DenseNet-201]
