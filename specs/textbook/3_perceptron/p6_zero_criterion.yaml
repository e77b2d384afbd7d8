description: >-
  A row with label y adds max(0, -y w·x) to the criterion J. With all weights 0 every row adds 0,
  though this perceptron gets OR wrong.
inputs: {x1: binary, x2: binary}
outputs:
  y: {type: number, activation: sign, weights: [0, 0], bias: [0]}
claims:
  With w = 0, J is 0:
    always: max(0, -(1 if x1 or x2 else -1) * logit(y)) == 0
    expect: proved
  J = 0 means no mistakes:
    always: y == (1 if x1 or x2 else -1)
    expect: refuted
