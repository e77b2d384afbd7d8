description: Empirical. A single unit draws one straight line, which leaves at least one of the four clusters on the wrong side.
inputs: {x1: number, x2: number}
outputs:
  signs: {type: binary, classes: [alike, unlike]}
data:
  train: {generate: xor, rows: 200}
  test: {generate: xor, rows: 200}
training: {optimizer: momentum, learning_rate: 0.3, batch_size: all, epochs: 200, early_stopping: false}
claims:
  A single unit does not learn the four clusters:
    measured: accuracy <= 0.85
    runs: 20
