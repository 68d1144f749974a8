# The hierarchical classifier with its paper's settings, and its random split: duplicates can leak into testing.
split: {kind: random, draw: {train: 500, test: 100}}
balance: false
data: {trim_margins: false}
tree:
  - normal
  - pneumonia:
      - covid
      - other_pneumonia:
          - viral_pneumonia
          - lung_opacity?  # only where --data.classes chooses it
network:
  backbones: [resnet50.tv_in1k, densenet201.tv_in1k]
  squeeze_excite: true
  hidden: [512, 128]
  dropout: 0.2
stages:
  finetune:
    kind: classifier
    epochs: 50
    batch_size: 20
    penalty: 1
    optimizer: {name: sgd, lr: 1.0e-4, reference_batch: 20, weight_decay: 0, schedule: constant, warmup: 0}
    augment: {min_crop_area: 1, rotation: 15, horizontal_flip: 0.5, vertical_flip: 0.5}

profiles:
  cpu:
    data: {image_size: 112}
    stages: {finetune: {epochs: 6}}
  smoke:
    data: {image_size: 32}
    split: {draw: null}
    network: {backbones: [tiny_resnet, tiny_densenet], pretrained: false, hidden: [32, 16], dropout: 0.1}
    stages:
      lungs: {kind: segmenter, epochs: 2, steps: 30, size: 32}  # runs only with --lungs
      finetune:
        epochs: 2
        batch_size: 8
        optimizer: {name: adamw, lr: 3.0e-3, schedule: cosine}
