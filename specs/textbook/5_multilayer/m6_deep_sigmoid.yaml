description: Empirical. A sigmoid's slope is at most 1/4, so the gradient fades on its way back through eight layers.
inputs:
  x: {type: vector, size: 2, bins: 0}
hidden:
  - &layer {units: 16, activation: sigmoid}
  - *layer
  - *layer
  - *layer
  - *layer
  - *layer
  - *layer
  - *layer
outputs:
  y: binary
data:
  train: {generate: xor, rows: 64}
  test: {generate: xor, rows: 200}
training: {optimizer: sgd, learning_rate: 0.05, batch_size: all, epochs: 200, early_stopping: false}
claims:
  With the same training, eight sigmoid layers do no better than a coin:
    measured: log_loss == log(2)
    within: 0.01
    runs: 20
