description: Empirical. Two lines are fitted to the same points of y = x, of which one is far off. Squaring its error gives it the last word.
inputs: {x: number}
outputs:
  by_mae: {type: number, column: y, loss: mae}
  by_mse: {type: number, column: y, loss: mse}
data:
  train:
    rows: [{x: 1, y: 1}, {x: 2, y: 2}, {x: 3, y: 3}, {x: 4, y: 4}, {x: 5, y: 5}, {x: 6, y: 36}, {x: 7, y: 7}]
training: {optimizer: sgd, learning_rate: 0.1, schedule: linear, batch_size: all, epochs: 1000}
claims:
  Mean absolute error resists the outlier:
    measured: weight(by_mae, x) == 1
    within: 0.02
  Mean squared error follows it:
    measured: weight(by_mse, x) > 3
