description: Without a bias, a step neuron always fires when all its inputs are 0.
inputs: {x1: binary, x2: binary}
outputs:
  unbiased: {type: binary, activation: step, bias: false}
  biased: {type: binary, activation: step}
claims:
  No step neuron without a bias computes AND:
    impossible: unbiased == (x1 and x2)
  No step neuron with a bias computes AND:
    impossible: biased == (x1 and x2)
    expect: refuted
