description: Without a bias, a line must pass through the origin.
inputs:
  x: {type: number, range: [-3, 3], integer: true}
outputs:
  unbiased: {type: number, bias: false}
  biased: number
claims:
  y = ax cannot fit y = 2x + 1:
    impossible: unbiased == 2 * x + 1
    within: 0.5
  y = ax + b cannot fit it either:
    impossible: biased == 2 * x + 1
    expect: refuted
