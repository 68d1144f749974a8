# The frozen features are computed once for each value of `spread`, so most trials only fit a head.
stages.head.alpha: {min: 1, max: 10000, log: true}
stages.head.copies: [0, 1, 2]
network.spread: [true, false]
