description: Many lines part the one false row of OR from the three true ones, so many weights classify it.
inputs: {x1: binary, x2: binary}
outputs:
  y: {type: number, activation: sign, bias: [-0.5], weights: [1, 1]}
  tilted: {type: number, activation: sign, bias: [-0.5], weights: [1, 0.9]}
  scaled: {type: number, activation: sign, bias: [-50], weights: [100, 100]}
claims:
  (-0.5, 1, 1) classifies OR:
    always: y == (1 if x1 or x2 else -1)
    expect: proved
  So does (-0.5, 1, 0.9):
    always: tilted == (1 if x1 or x2 else -1)
    expect: proved
  So does a positive multiple:
    always: scaled == (1 if x1 or x2 else -1)
    expect: proved
  So do all weights within 0.2 of the first:
    always: y == (1 if x1 or x2 else -1)
    weights: any
    where: -0.7 <= bias(y) <= -0.3 and 0.8 <= weight(y, x1) <= 1.2 and 0.8 <= weight(y, x2) <= 1.2
