# export DATA=/data/sarscov2-ct
# wandb sweep --project chestlab examples/sweep.yaml
# wandb agent ENTITY/chestlab/SWEEP_ID
#
# No trial sees the test set: each is scored on an inner split, and prints the command that tests it if it wins.
method: bayes
metric: {name: inner/auc, goal: maximize}
parameters:
  stages.finetune.optimizer.lr: {distribution: log_uniform_values, min: 1.0e-5, max: 1.0e-3}
  stages.finetune.augment.min_crop_area: {min: 0.4, max: 1.0}
  stages.head.components: {values: [2, 4, 8, 16]}
command:
  - chestlab
  - run
  - tsrnet
  - --data
  - ${envvar:DATA}
  - --devices
  - "2"
  - --wandb
  - ${envvar:WANDB_PROJECT}
  - --out
  - runs/sweep
  - ${args}
