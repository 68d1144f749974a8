# The penalised cross-entropy against the plain one. AdamW evens out the size of gradients, so it also runs with SGD.
recipe: hierarchical
variants:
  Penalised: {stages.finetune.penalty: 1}
  Plain: {stages.finetune.penalty: 0}
  Penalised with SGD: &sgd
    stages.finetune.optimizer: {name: sgd, lr: 1.0e-4, weight_decay: 0, schedule: constant, warmup: 0}  # the paper's
    stages.finetune.keep: best
  Plain with SGD: {<<: *sgd, stages.finetune.penalty: 0}
contrasts:
  - [Penalised, Plain]
  - [Penalised with SGD, Plain with SGD]
