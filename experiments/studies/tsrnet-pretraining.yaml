# TSRNet's Table 5: ImageNet then MoCo ("TS"), ImageNet alone and random weights, for two networks.
recipe: tsrnet-paper
settings:
  split.kind: grouped
  stages: {pretrain: null}
variants:
  RANet from TS:
  RANet from ImageNet: &imagenet {stages: {moco_unlabeled: null, moco_target: null}}
  RANet from random: &random {<<: *imagenet, network.pretrained: false}
  DenseNet-169 from TS: &densenet {network.backbones: [densenet169.tv_in1k]}
  DenseNet-169 from ImageNet: {<<: [*densenet, *imagenet]}
  DenseNet-169 from random: {<<: [*densenet, *random]}
contrasts:
  - [RANet from TS, RANet from ImageNet]
  - [RANet from TS, RANet from random]
  - [RANet from ImageNet, RANet from random]
  - [DenseNet-169 from TS, DenseNet-169 from ImageNet]
  - [DenseNet-169 from TS, DenseNet-169 from random]
  - [DenseNet-169 from ImageNet, DenseNet-169 from random]
