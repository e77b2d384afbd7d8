description: >-
  If a plane parts the classes with a margin, the perceptron rule finds one that parts them, after
  a number of mistakes that does not depend on the number of rows.
inputs:
  x: {type: vector, size: 5}
outputs:
  y: {type: binary, classes: [-1, 1], activation: sign}
data:
  train: {generate: separable, rows: 100, margin: 0.1}
training: {rule: perceptron}
claims:
  On separable data it gets every row right:
    measured: converged and accuracy == 1
    split: train
    runs: 500
  Row by row, it makes at most (R / margin)² updates:
    measured: updates <= (radius / margin) ** 2
    runs: 500
