description: The rectified linear unit, or ReLU, is a line with one bend.
inputs:
  x: {type: number, range: [-100, 100]}
outputs:
  y: {type: number, activation: relu, weights: [1]}
claims:
  ReLU is 0 below zero:
    always: y == 0
    where: x <= 0
    expect: proved
  It is the identity above:
    always: y == x
    where: x >= 0
    expect: proved
