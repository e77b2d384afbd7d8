description: With two classes only the difference of the scores matters, and softmax is its sigmoid.
inputs:
  z: {type: vector, size: 2, range: [-10, 10]}
outputs:
  softmax: {type: category, classes: [a, b], weights: [[1, 0], [0, 1]]}
  sigmoid: {type: binary, weights: [1, -1]}
claims:
  With two classes softmax is a sigmoid:
    always: p(softmax, "a") == p(sigmoid)
    expect: proved
