# TSRNet (Sun et al. 2022) for new patients: MoCo, then RANet finetuned, then PCA and an ELM on its features.
# docs/evidence/papers.md says why it differs from the paper; the study `tsrnet-tuning` compares the choices.
extends: tsrnet-paper
split: {kind: grouped}
balance: true
data: {trim_margins: true}
stages:
  finetune: {keep: average}
  head: {components: 16}
evaluation: {mirror: true}

profiles:
  cpu:
    stages:
      # On a CPU budget MoCo gains nothing at a momentum of 0.99 or 0.999, so it is brief and keeps the paper's.
      moco_unlabeled: {epochs: 1, momentum: 0.999}
      moco_target: {epochs: 1, momentum: 0.999}
