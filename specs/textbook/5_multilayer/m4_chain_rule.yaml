description: >-
  One step by hand. With x = 2 the hidden unit gives h = 1 and the output 3, for a target of 1.
  The loss (y - 1)² has slope 4, and the chain rule carries that back to each weight.
inputs: {x: number}
hidden:
  - {activation: relu, weights: [0.5], bias: [0]}
outputs:
  y: {type: number, weights: [3], bias: [0]}
data:
  train: {rows: [{x: 2, y: 1}]}
training: {optimizer: sgd, learning_rate: 0.01, epochs: 1, early_stopping: false}
claims:
  The output's weight moves against slope × h:
    measured: weight(y, hidden[0][0]) == 3 - 0.01 * 4 * 1
  The hidden weight moves against slope × the output's weight × x:
    measured: weight(hidden[0][0], x) == 0.5 - 0.01 * 4 * 3 * 2
  This small step lowers the error from 2:
    measured: rmse < 2
    split: train
