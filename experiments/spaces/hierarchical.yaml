stages.finetune.optimizer.lr: {min: 1.0e-5, max: 1.0e-3, log: true}
stages.finetune.penalty: [0, 0.5, 1, 2]
stages.finetune.augment.min_crop_area: {min: 0.5, max: 1}
network.dropout: {min: 0, max: 0.5}
