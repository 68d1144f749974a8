# The baseline to beat: logistic regression on frozen ImageNet features.
stages:
  head: {kind: head, reducer: none, classifier: linear}

profiles:
  cpu:
    data: {image_size: 112}
  smoke:
    data: {image_size: 32}
    network: {backbones: [tiny_resnet], pretrained: false}
    stages:
      lungs: {kind: segmenter, epochs: 2, steps: 30, size: 32}  # runs only with --lungs
