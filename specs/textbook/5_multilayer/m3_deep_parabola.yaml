description: >-
  Layers of only three ReLUs also approximate x². Each folds [0, 1] once more into a sawtooth, and the
  third unit carries x minus the sawteeth so far. Each layer divides the error by four.
inputs:
  x: {type: number, range: [0, 1]}
hidden:
  - {weights: [[1], [1], [1]], bias: [0, -0.5, 0]}
  - {weights: [[2, -4, 0], [2, -4, 0], [-0.5, 1, 1]], bias: [0, -0.5, 0]}
  - {weights: [[2, -4, 0], [2, -4, 0], [-0.125, 0.25, 1]], bias: [0, -0.5, 0]}
outputs:
  y: {type: number, weights: [-0.03125, 0.0625, 1]}
claims:
  Three narrow layers come within 0.004 of x²:
    always: y == x ** 2
    within: 0.004
    expect: proved
