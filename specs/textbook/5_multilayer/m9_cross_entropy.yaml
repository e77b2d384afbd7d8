description: >-
  Two classes take one sigmoid, and three or more take a softmax. Cross-entropy is least when each
  probability is the class's true share, so that is what both learn.
inputs:
  cloudy: binary
outputs:
  rain: {type: binary, activation: sigmoid, loss: binary_cross_entropy}
  wind: {type: category, classes: [calm, breeze, gale], activation: softmax, loss: categorical_cross_entropy}
data:
  train:
    rows:
      - {cloudy: 0, rain: 0, wind: calm}
      - {cloudy: 0, rain: 0, wind: calm}
      - {cloudy: 0, rain: 0, wind: breeze}
      - {cloudy: 0, rain: 1, wind: gale}
      - {cloudy: 1, rain: 0, wind: calm}
      - {cloudy: 1, rain: 1, wind: breeze}
      - {cloudy: 1, rain: 1, wind: gale}
      - {cloudy: 1, rain: 1, wind: gale}
training: {optimizer: sgd, learning_rate: 1, batch_size: all, epochs: 200}
claims:
  The sigmoid learns the share of the positive class:
    table: [{cloudy: 0, p(rain): 0.25}, {cloudy: 1, p(rain): 0.75}]
    within: 0.0001
  The softmax learns the share of each of three classes:
    table: [{cloudy: 0, p(wind): [0.5, 0.25, 0.25]}, {cloudy: 1, p(wind): [0.25, 0.25, 0.5]}]
    within: 0.0001
