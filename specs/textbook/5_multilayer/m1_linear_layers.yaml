description: A linear function of a linear function is linear, so without a bend between them more layers add nothing.
inputs: {x1: binary, x2: binary}
hidden:
  - {activation: linear, weights: [[1, 2], [3, -1]], bias: [1, 0]}
  - {activation: linear, weights: [[1, 1], [2, -1]], bias: [0, 2]}
outputs:
  y: {type: binary, weights: [1, -2], bias: [3]}
claims:
  Three linear layers collapse into one:
    always: logit(y) == 6 * x1 - 9 * x2 - 4
    expect: proved
  No weights make linear layers compute XOR:
    impossible: y == (x1 != x2)
