# TSRNet's Table 4: four initialisations of RANet. The second CT set is --pretrain-data.
recipe: tsrnet-paper
needs: [pretrain]
settings:
  split.kind: grouped
  stages: {moco_unlabeled: null, moco_target: null, head: null}
variants:
  Random: {network.pretrained: false, stages.pretrain: null}
  ImageNet: {stages.pretrain: null}
  CT: {network.pretrained: false}
  ImageNet + CT:
contrasts:
  - [ImageNet, Random]
  - [CT, ImageNet]
  - [ImageNet + CT, ImageNet]
