description: The line y = wx + b meets the y axis at b and the x axis at -b / w. The minus sign is easily lost.
inputs:
  x: {type: number, range: [-2, 2]}
outputs:
  y: {type: number, weights: [2], bias: [1]}
claims:
  y = 2x + 1 meets the y axis at 1:
    table: [{x: 0, y: 1}]
  It meets the x axis at -0.5:
    table: [{x: -0.5, y: 0}]
  It meets the x axis at 0.5:
    table: [{x: 0.5, y: 0}]
    expect: refuted
