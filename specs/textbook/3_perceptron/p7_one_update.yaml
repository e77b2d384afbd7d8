description: >-
  From zero weights every row lies on the boundary, which counts as a mistake. One update then
  adds the learning rate times the sum of y x.
inputs:
  x: {type: vector, size: 2}
outputs:
  y: {type: binary, classes: [-1, 1], activation: sign}
data:
  train:
    rows:
      - {x: [2, 1], y: 1}
      - {x: [1, 2], y: 1}
      - {x: [-1, -3], y: -1}
training: {rule: perceptron, learning_rate: 0.5, batch_size: all}
claims:
  A row on the boundary counts as a mistake:
    measured: updates == 3
  The weights gain half of the sum of y x:
    measured: all(weight(y, x) == 0.5 * ([2, 1] + [1, 2] - [-1, -3]))
  The bias gains half of the sum of y:
    measured: bias(y) == 0.5 * (1 + 1 - 1)
