description: The step function is flat on both sides of its jump, so it gives gradient descent no slope to follow.
inputs:
  x: {type: number, range: [-100, 100]}
outputs:
  y: {type: number, activation: step, weights: [1]}
claims:
  The step gives only 0 and 1:
    always: y in [0, 1]
    expect: proved
  It is flat at 0 before the jump:
    always: y == 0
    where: x <= -0.001
    expect: proved
  It is flat at 1 after the jump:
    always: y == 1
    where: x >= 0.001
    expect: proved
  It fires at exactly 0:
    table: [{x: 0, y: 1}]
