# A lung segmenter alone, from images with masks or from CT without. Give its run to another as --mask-data.
lungs: mask
data: {image_size: 128}
stages:
  lungs: {kind: segmenter}

profiles:
  cpu:
  smoke:
    stages: {lungs: {epochs: 2, steps: 30, size: 32}}
