description: Softmax turns scores into probabilities. Here the inputs are the scores themselves, up to huge ones.
inputs:
  z: {type: vector, size: 3, range: [-1000, 1000]}
outputs:
  y: {type: category, classes: [a, b, c], weights: [[1, 0, 0], [0, 1, 0], [0, 0, 1]]}
  shifted: {type: category, classes: [a, b, c], weights: [[1, 0, 0], [0, 1, 0], [0, 0, 1]], bias: [5, 5, 5]}
claims:
  It is non-negative and sums to 1, for any weights:
    always: min(p(y)) >= 0 and sum(p(y)) == 1
    weights: any
  It never reverses the order of its inputs:
    always: p(y, "a") >= p(y, "b")
    where: z[0] >= z[1]
  So the largest score wins:
    always: y == "a"
    where: z[0] >= max(z[1], z[2]) + 1
    expect: proved
  It ignores a moderate shift of every score:
    always: all(p(y) == p(shifted))
    where: all(abs(z) <= 50)
    expect: proved
  It stays finite on huge scores:
    table:
      - {z: [1e30, 0, -1e30], p(y): [1, 0, 0]}
      - {z: [1e30, 1e30, 0], p(y): [0.5, 0.5, 0]}
      - {z: [-1000, -1000, -1000], p(y): [0.3333, 0.3333, 0.3333]}
    within: 0.0001
