description: Empirical. One hidden unit only rises or only falls, so it misses a parabola even on its training rows.
inputs:
  x: {type: number, range: [-1, 1], bins: 0}
hidden:
  - {units: 1, activation: tanh}
outputs:
  y: number
data:
  train: {generate: function, function: x ** 2, rows: 200}
training: {optimizer: momentum, learning_rate: 0.05, batch_size: all, epochs: 500, early_stopping: false}
claims:
  It explains less than 70% of its own training rows:
    measured: r2 < 0.7
    split: train
    runs: 20
