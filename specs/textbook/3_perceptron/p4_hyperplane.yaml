description: A perceptron cuts its inputs' space in two along a hyperplane, here the line x1 + 2 x2 = 1.
inputs:
  x1: {type: number, range: [-5, 5]}
  x2: {type: number, range: [-5, 5]}
outputs:
  y: {type: binary, classes: [-1, 1], activation: sign, weights: [1, 2], bias: [-1]}
  shifted: {type: binary, classes: [-1, 1], activation: sign, weights: [1, 2], bias: [-4]}
claims:
  It answers +1 on the side that the weights point to:
    always: y == 1
    where: x1 + 2 * x2 >= 1.001
    expect: proved
  It answers -1 on the other side:
    always: y == -1
    where: x1 + 2 * x2 <= 0.999
    expect: proved
  Another bias moves the line without turning it:
    always: logit(shifted) == logit(y) - 3
    expect: proved
