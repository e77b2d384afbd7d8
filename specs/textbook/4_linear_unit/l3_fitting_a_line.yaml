description: Training a linear unit on squared error finds the line behind scattered points, here of made-up cereals.
inputs:
  sugars: {type: number, range: [0, 15]}
outputs:
  calories: number
data:
  train: {generate: function, function: 2.5 * sugars + 90, noise: 3, rows: 200}
training: {optimizer: sgd, learning_rate: 0.3, batch_size: all, epochs: 50}
claims:
  It finds a slope of about 2.5 and an intercept of about 90:
    measured: abs(weight(calories, sugars) - 2.5) < 0.2 and abs(bias(calories) - 90) < 2
