# TSRNet (Sun et al. 2022) for new patients: MoCo, then RANet finetuned, then PCA and an ELM on its features.
# What differs from the paper was chosen in the study `tsrnet-tuning`.
extends: tsrnet-paper
split: {kind: grouped}
stages:
  finetune: {keep: average}
  head: {components: 16}
evaluation: {mirror: true}

profiles:
  cpu:
    stages:
      # In tuning, so little MoCo gained nothing at either momentum.
      moco_unlabeled: {epochs: 1, momentum: 0.999}
      moco_target: {epochs: 1, momentum: 0.999}
