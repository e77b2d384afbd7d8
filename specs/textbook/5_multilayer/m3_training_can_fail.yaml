description: Empirical. Two ReLUs can compute XOR, but from many starts gradient descent gets stuck before it finds how.
inputs: {x1: binary, x2: binary}
hidden: [2]
outputs:
  y: binary
data:
  train:
    rows:
      - {x1: 0, x2: 0, y: 0}
      - {x1: 0, x2: 1, y: 1}
      - {x1: 1, x2: 0, y: 1}
      - {x1: 1, x2: 1, y: 0}
training: {optimizer: sgd, learning_rate: 0.3, batch_size: all, epochs: 1000, early_stopping: false}
claims:
  Training sometimes finds the weights that exist:
    measured: accuracy == 1
    split: train
    runs: 50
    share: 0.05
  Training always finds them:
    measured: accuracy == 1
    split: train
    runs: 50
    expect: refuted
