description: Each ReLU adds a bend to a line. With n of them, evenly spaced, the line stays within 1 / (2n)² of x².
inputs:
  x: {type: number, range: [0, 1]}
hidden:
  - {weights: [[1], [1], [1], [1]], bias: [0, -0.25, -0.5, -0.75]}
outputs:
  y: {type: number, weights: [0.25, 0.5, 0.5, 0.5]}
claims:
  Four ReLUs come within 0.016 of x²:
    always: y == x ** 2
    within: 0.016
    expect: proved
