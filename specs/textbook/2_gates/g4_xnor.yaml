description: Gates in two layers compute what no single gate can. The inputs agree when both are on, or neither is.
inputs: {x1: binary, x2: binary}
hidden:
  - {activation: sigmoid, bias: [-30, 10], weights: [[20, 20], [-20, -20]]}
outputs:
  xnor: {type: binary, bias: [-10], weights: [20, 20]}
  xor: {type: binary, bias: [10], weights: [-20, -20]}
claims:
  The hidden units are AND and (NOT x1) AND (NOT x2):
    always: all(hidden[0] == [x1 and x2, not x1 and not x2])
    within: 0.0001
    expect: proved
  OR over them is XNOR:
    always: xnor == (x1 == x2)
    expect: proved
  Its negation is XOR:
    always: xor == (x1 != x2)
    expect: proved
