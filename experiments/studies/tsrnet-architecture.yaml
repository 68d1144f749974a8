# TSRNet's Table 3: what attention, the ELM and PCA each add.
recipe: tsrnet-paper
settings:
  split.kind: grouped
  stages: {moco_unlabeled: null, moco_target: null, pretrain: null}  # ImageNet weights alone
variants:
  ResNet-50: {network.backbones: [resnet50.tv_in1k], stages.head: null}
  RANet: {stages.head: null}
  RANet + ELM: {stages.head.reducer: none}
  RANet + PCA + ELM:
contrasts:
  - [RANet, ResNet-50]
  - [RANet + ELM, RANet]
  - [RANet + PCA + ELM, RANet + ELM]
  - [RANet + PCA + ELM, RANet]
