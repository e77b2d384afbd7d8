description: On paper the sigmoid never reaches 0 or 1. A computer's float32 runs out of digits, and it does.
inputs:
  x: {type: number, range: [-100, 100]}
outputs:
  y: {type: number, activation: sigmoid, weights: [1]}
claims:
  The sigmoid never falls:
    increasing: {output: y, input: x}
    expect: proved
  From -15 to 15 it lies strictly between 0 and 1:
    always: 0 < y < 1
    where: -15 <= x <= 15
    expect: proved
  From -100 to 100 it lies strictly between 0 and 1:
    always: 0 < y < 1
    expect: refuted
  At least it never reaches 1:
    always: y < 1
    expect: refuted
  In float32 it reaches 1 between 16 and 18:
    table: [{x: 16, y < 1: true}, {x: 18, y < 1: false}]
