# The penalised cross-entropy against the plain one.
recipe: hierarchical
variants:
  Penalised: {stages.finetune.penalty: 1}
  Plain: {stages.finetune.penalty: 0}
