description: A sum of 4.6 either way takes a sigmoid to within a hundredth of its limit. A sum of 4.0 does not.
inputs:
  x: {type: number, range: [-5, 5]}
outputs:
  y: {type: number, activation: sigmoid, weights: [1]}
claims:
  sigmoid(4.6) rounds to 0.99, and sigmoid(-4.6) to 0.01:
    table: [{x: 4.6, y: 0.99}, {x: -4.6, y: 0.01}]
    within: 0.005
  sigmoid(4.0) rounds to 0.99:
    table: [{x: 4.0, y: 0.99}]
    within: 0.005
    expect: refuted
  sigmoid(4.0) is 0.982:
    table: [{x: 4.0, y: 0.982}]
    within: 0.0005
