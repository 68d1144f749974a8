stages.finetune.optimizer.lr: {min: 1.0e-5, max: 1.0e-3, log: true}
stages.finetune.optimizer.weight_decay: {min: 1.0e-5, max: 0.1, log: true}
stages.finetune.augment.min_crop_area: {min: 0.4, max: 1}
stages.finetune.keep: [best, average]
