description: >-
  Each layer feeds all of the next and nothing else. Inputs compute nothing, so nnspec calls this
  a two-layer net; a course that counts the input layer says three.
inputs:
  x: {type: vector, size: 2, range: [-1, 1]}
hidden:
  - {units: 3, activation: relu}
outputs:
  y: number
claims:
  A hidden unit reads every input as it is, and none of its neighbours:
    always: hidden[0][1] == max(0, sum(weight(hidden[0][1], x) * x) + bias(hidden[0][1]))
    weights: any
    weight_range: [-2, 2]
  The output reads every hidden unit, and no input:
    always: y == sum(weight(y, hidden[0]) * hidden[0]) + bias(y)
    weights: any
    weight_range: [-2, 2]
