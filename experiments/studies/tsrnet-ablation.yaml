# TSRNet's Figure 13: one part exchanged at a time.
recipe: tsrnet-paper
settings:
  split.kind: grouped
  stages: {moco_unlabeled: null, moco_target: null, pretrain: null}  # ImageNet weights alone
variants:
  RANet + PCA + ELM:
  ResNet-50 + PCA + ELM: {network.backbones: [resnet50.tv_in1k]}
  DenseNet-169 + PCA + ELM: {network.backbones: [densenet169.tv_in1k]}
  RANet + ICA + ELM: {stages.head.reducer: ica}
  RANet + ReliefF + ELM: {network.hidden: [10], stages.head.reducer: relieff}
  RANet + PCA + SNN: {stages.head.classifier: snn}
contrasts:
  - [RANet + PCA + ELM, ResNet-50 + PCA + ELM]
  - [RANet + PCA + ELM, DenseNet-169 + PCA + ELM]
  - [RANet + PCA + ELM, RANet + ICA + ELM]
  - [RANet + PCA + ELM, RANet + ReliefF + ELM]
  - [RANet + PCA + ELM, RANet + PCA + SNN]
