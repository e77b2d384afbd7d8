description: A smaller bias gives OR, and a large negative weight negates its input.
inputs: {x1: binary, x2: binary}
outputs:
  either: {type: binary, bias: [-10], weights: [20, 20]}
  not_x1: {type: binary, bias: [10], weights: [-20, 0]}
  neither: {type: binary, bias: [10], weights: [-20, -20]}
claims:
  (-10, 20, 20) is OR:
    always: either == (x1 or x2)
    expect: proved
  (10, -20) is NOT:
    always: not_x1 == (not x1)
    expect: proved
  (10, -20, -20) is (NOT x1) AND (NOT x2):
    always: neither == (not x1 and not x2)
    expect: proved
