description: A McCulloch-Pitts neuron weighs its inputs, subtracts a threshold, and passes the rest through a function.
inputs:
  x1: {type: number, range: [-5, 5], integer: true}
  x2: {type: number, range: [-5, 5], integer: true}
outputs:
  fires: {type: binary, activation: step, weights: [2, -1], threshold: [3]}
  soft: {type: number, activation: sigmoid, weights: [2, -1], threshold: [3]}
  biased: {type: number, activation: sigmoid, weights: [2, -1], bias: [-3]}
claims:
  A step neuron fires when the weighted sum reaches its threshold:
    always: fires == (2 * x1 - x2 >= 3)
    expect: proved
  A sigmoid neuron squashes the same difference:
    always: soft == 1 / (1 + exp(-(2 * x1 - x2 - 3)))
    expect: proved
  A threshold is a negated bias:
    always: logit(soft) == logit(biased)
    within: 0
    expect: proved
