description: Empirical. An active ReLU has slope 1, so the gradient reaches the first of eight layers.
inputs:
  x: {type: vector, size: 2, bins: 0}
hidden: [16, 16, 16, 16, 16, 16, 16, 16]
outputs:
  y: binary
data:
  train: {generate: xor, rows: 64}
  test: {generate: xor, rows: 200}
training: {optimizer: sgd, learning_rate: 0.05, batch_size: all, epochs: 200, early_stopping: false}
claims:
  Eight ReLU layers learn the four clusters:
    measured: log_loss < 0.2
    runs: 20
