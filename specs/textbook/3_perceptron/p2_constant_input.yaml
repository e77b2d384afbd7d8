description: The bias is one more weight, on an input that is always 1.
inputs:
  one: {type: number, range: [0, 1], integer: true}
  x1: {type: number, range: [-5, 5], integer: true}
  x2: {type: number, range: [-5, 5], integer: true}
outputs:
  biased: {type: number, activation: sign, weights: [0, 2, -1], bias: [-3]}
  extended: {type: number, activation: sign, weights: [-3, 2, -1], bias: false}
claims:
  A constant input of 1 stands for the bias:
    always: extended == biased
    where: one == 1
    expect: proved
  The answer is then the sign of w·x in three dimensions:
    always: extended == (1 if -3 * one + 2 * x1 - x2 >= 0 else -1)
    expect: proved
