stages.head.alpha: {min: 0.1, max: 10000, log: true}
stages.head.copies: [0, 1, 2]
evaluation.mirror: [false, true]
