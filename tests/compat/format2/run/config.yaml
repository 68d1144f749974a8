recipe: probe
profile: smoke
seed: 0
data:
  image_size: 32
  window_level: -600.0
  window_width: 1500.0
  slices_per_scan: 8
  white_levels: null
  ct_offset: null
  classes: null
  columns:
    path: null
    label: null
    patient: null
    source: null
    split: null
  where: {}
  patient_pattern: null
  findings: null
  uncertain: unknown
  unmentioned: absent
  path: ../format1/images
  unlabeled: null
  pretrain: null
  cache: null
split:
  kind: grouped
  val: 0.2
  test: 0.2
  use_given: true
  draw: null
  folds: null
  leave_out: null
  fold: 0
  member: false
  nested: false
  seed: null
level: auto
folds: null
leave_out: null
tree: null
balance: true
network:
  backbones:
  - tiny_resnet
  view:
    margin: 0.0
    standardise: false
  squeeze_excite: false
  hidden: []
  dropout: 0.0
  frozen: false
  head: null
  pooling: null
  pretrained: false
  checkpoint: null
stages:
  head:
    reducer: none
    components: 4
    classifier: linear
    hidden: 1000
    activation: tanh
    alpha: auto
    class_weight: null
    kind: head
    only: null
    nodes: {}
callbacks: []
loggers: []
evaluation:
  positive: null
  sensitivity: 0.95
  rule: most_probable
  by: []
  mirror: false
hardware:
  devices: 1
  accelerator: auto
  precision: 32-true
  compile: false
  workers: 1
  slurm: null
wandb:
  project: null
  entity: null
  group: null
  name: null
  tags: []
  offline: false
  upload: []
