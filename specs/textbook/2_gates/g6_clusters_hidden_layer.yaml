description: Empirical. Four clusters lie as in the XNOR table, and a hidden layer bends the boundary around them.
inputs:
  x1: {type: number, bins: 0}
  x2: {type: number, bins: 0}
hidden:
  - {units: 8, activation: tanh}
outputs:
  signs: {type: binary, classes: [alike, unlike]}
data:
  train: {generate: xor, rows: 200}
  test: {generate: xor, rows: 200}
training: {optimizer: momentum, learning_rate: 0.3, batch_size: all, epochs: 200, early_stopping: false}
claims:
  A hidden layer learns the four clusters:
    measured: accuracy >= 0.98
    runs: 20
