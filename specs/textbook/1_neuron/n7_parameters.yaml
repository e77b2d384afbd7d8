description: All that a net learns is in its weights and thresholds. Each unit has a weight for each input, and one threshold.
inputs:
  x: {type: vector, size: 4}
hidden: [5, 3]
outputs:
  y: {type: vector, size: 2}
claims:
  A layer has (inputs + 1) × units parameters:
    measured: parameters == (4 + 1) * 5 + (5 + 1) * 3 + (3 + 1) * 2
    expect: proved
