description: A ReLU that is negative on every row passes no gradient back, so plain descent never wakes it.
inputs: {x: number}
hidden:
  - {activation: relu, weights: [1], bias: [-4]}
outputs:
  y: {type: number, weights: [1], bias: [0]}
data:
  train: {rows: [{x: 1, y: 0}, {x: 2, y: 0}, {x: 3, y: 1}]}
training: {optimizer: sgd, learning_rate: 0.05, batch_size: all, epochs: 5000, early_stopping: false}
claims:
  Its weights never move:
    measured: weight(hidden[0][0], x) == 1 and bias(hidden[0][0]) == -4
    within: 0
  It stays dead on these inputs:
    always: hidden[0][0] == 0
    expect: proved
