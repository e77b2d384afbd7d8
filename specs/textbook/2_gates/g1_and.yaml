description: A sigmoid unit with large weights is a logic gate. This one needs both inputs to outweigh its bias.
inputs: {x1: binary, x2: binary}
outputs:
  y: {type: binary, bias: [-30], weights: [20, 20]}
claims:
  (-30, 20, 20) is AND:
    always: y == (x1 and x2)
    expect: proved
  Its output is within 0.0001 of the truth table:
    table:
      - {x1: 0, x2: 0, p(y): 0}
      - {x1: 0, x2: 1, p(y): 0}
      - {x1: 1, x2: 0, p(y): 0}
      - {x1: 1, x2: 1, p(y): 1}
    within: 0.0001
