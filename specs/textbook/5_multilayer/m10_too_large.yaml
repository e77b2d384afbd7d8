description: Empirical. A net with far more weights than rows learns their noise by heart.
inputs:
  x: {type: vector, size: 8, range: [-1, 1], bins: 0}
hidden: [64]
outputs:
  y: number
data:
  train: {generate: function, function: "x[0]", noise: 0.5, rows: 60}
  test: {generate: function, function: "x[0]", noise: 0.5, rows: 200}
training: {optimizer: momentum, learning_rate: 0.05, batch_size: all, epochs: 500, early_stopping: false}
claims:
  It fits its training rows far more closely than their noise of 0.5:
    measured: rmse < 0.1
    split: train
    runs: 20
  On new rows its error is well above that noise:
    measured: rmse > 0.6
    runs: 20
