description: Some notes swap the 20 and the 30 of the AND gate. Then either input alone outweighs the bias.
inputs: {x1: binary, x2: binary}
outputs:
  y: {type: binary, bias: [-20], weights: [30, 30]}
claims:
  (-20, 30, 30) is AND:
    always: y == (x1 and x2)
    expect: refuted
  (-20, 30, 30) is OR:
    always: y == (x1 or x2)
    expect: proved
