description: Dropout silences units at random in training only. In prediction every unit takes part, unscaled.
inputs:
  x: {type: number, range: [0, 10]}
hidden:
  - {weights: [[1], [2], [4]]}
  - {type: dropout, rate: 0.5}
outputs:
  y: {type: number, weights: [1, 1, 1]}
claims:
  In prediction dropout does nothing:
    always: y == 7 * x
    expect: proved
