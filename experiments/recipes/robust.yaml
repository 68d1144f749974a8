# For new patients and hospitals: logistic regression on a frozen DINOv2's features of the lungs alone.
# CT needs no masks. X-rays without masks or --mask-data are used whole.
# docs/evidence/robust.md says how each choice was made.
lungs: auto
data: {image_size: 168}
network:
  backbones: [vit_small_patch14_dinov2.lvd142m]
  blocks: [4, 6, 8]
  spread: true
  ignore_black: true
stages:
  head:
    kind: head
    reducer: none
    classifier: linear
    alpha: 100
    copies: 1
    augment:
      min_crop_area: 0.8
      rotation: 5
      brightness: 0.15
      contrast: 0.2
      gamma: 1.4
      blur: 0.3
      sharpen: 1
      jpeg: 0.5
      noise: 0.02

profiles:
  cpu:
  smoke:
    data: {image_size: 32}
    network: {backbones: [tiny_vit], pretrained: false, blocks: [1, 2]}
    stages:
      lungs: {kind: segmenter, epochs: 2, steps: 30, size: 32}
      head: {alpha: 1}
