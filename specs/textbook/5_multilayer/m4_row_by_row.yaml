description: Backpropagation needs no batch. A small step after each single row also learns XOR.
inputs: {x1: binary, x2: binary}
hidden:
  - {units: 8, activation: tanh}
outputs:
  y: binary
data:
  train:
    rows:
      - {x1: 0, x2: 0, y: 0}
      - {x1: 0, x2: 1, y: 1}
      - {x1: 1, x2: 0, y: 1}
      - {x1: 1, x2: 1, y: 0}
training: {optimizer: sgd, learning_rate: 0.2, batch_size: 1, epochs: 300, early_stopping: false}
claims:
  Training row by row learns XOR:
    always: y == (x1 != x2)
    expect: proved
