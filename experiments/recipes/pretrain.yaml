# A backbone for chest images, from many sets that each keep their own labels. See docs/guides/pretraining.md.
# Any recipe takes the result as --network.checkpoint. It sees images as `robust` does: the lungs alone.
lungs: auto
data: {image_size: 336}
split: {val: 0.02, test: 0.03}
network:
  backbones: [vit_base_patch14_dinov2.lvd142m]
  blocks: [9, 12]   # earlier blocks carry over to other hospitals less well
  spread: true
  ignore_black: true
stages:
  # It runs only if some images have no labels, or if the stage below is left out.
  moco: {kind: moco, images: unlabeled, epochs: 20, batch_size: 64}
  multitask:
    kind: multitask
    epochs: 15
    batch_size: 64
    keep_patches: 0.7
    # A backbone that learns much faster than this forgets more of DINOv2 than the labels teach it.
    optimizer: {lr: 4.0e-4, reference_batch: 32, backbone_share: 0.03, layer_decay: 0.85, weight_decay: 0.05, warmup: 0.1}
    augment:
      min_crop_area: 0.8
      rotation: 5
      horizontal_flip: 0   # the heart lies on the left
      brightness: 0.15
      contrast: 0.2
      gamma: 1.4
      blur: 0.3
      sharpen: 1
      jpeg: 0.5
      noise: 0.02

profiles:
  cpu:
    data: {image_size: 168}
    split: {val: 0.1, test: 0.1}
    network: {backbones: [vit_small_patch14_dinov2.lvd142m], blocks: [6, 8]}
    stages:
      moco: {epochs: 2, batch_size: 32}
      multitask: {epochs: 4, batch_size: 32, optimizer: {lr: 5.0e-4}}
  smoke:
    data: {image_size: 32}
    split: {val: 0.2, test: 0.2}
    network: {backbones: [tiny_vit], pretrained: false, blocks: [1, 2]}
    stages:
      lungs: {kind: segmenter, epochs: 2, steps: 30, size: 32}
      moco: {epochs: 1, batch_size: 8, queue_size: 32}
      multitask: {epochs: 2, batch_size: 8, optimizer: {lr: 3.0e-3, backbone_share: 1}}
