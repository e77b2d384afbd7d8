description: A perceptron is one layer. It weighs its d inputs, adds a bias, and answers with the sign.
inputs:
  x: {type: vector, size: 3, range: [-10, 10]}
outputs:
  y: {type: number, activation: sign}
claims:
  With 3 inputs it has 4 weights:
    measured: parameters == 3 + 1
    expect: proved
  It answers +1 or -1, whatever its weights:
    always: y in [-1, 1]
    weights: any
