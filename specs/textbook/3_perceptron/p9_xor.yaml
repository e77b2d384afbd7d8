description: No line parts the true rows of XOR from the false ones, so the perceptron rule never settles.
inputs: {x1: binary, x2: binary}
outputs:
  y: {type: binary, activation: step}
data:
  train:
    rows:
      - {x1: 0, x2: 0, y: 0}
      - {x1: 0, x2: 1, y: 1}
      - {x1: 1, x2: 0, y: 1}
      - {x1: 1, x2: 1, y: 0}
training: {rule: perceptron, epochs: 100}
claims:
  No perceptron computes XOR:
    impossible: y == (x1 != x2)
  No perceptron gets even three of its rows right:
    impossible: y == (x1 != x2)
    where: not (x1 and x2)
    expect: refuted
  Training stops without converging, at 3 rows of 4 or fewer:
    measured: not converged and accuracy <= 0.75
    split: train
  No perceptron computes AND:
    impossible: y == (x1 and x2)
    expect: refuted
