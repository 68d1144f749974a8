# The MoCo stages are left alone, so each fold pretrains once for all trials.
stages.finetune.optimizer.lr: {min: 1.0e-5, max: 1.0e-3, log: true}
stages.finetune.augment.min_crop_area: {min: 0.4, max: 1}
stages.head.components: [2, 4, 8, 16]
stages.head.classifier: [elm, snn, linear]
