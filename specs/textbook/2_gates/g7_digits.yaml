description: Empirical. A hidden layer reads handwritten digits from 8 × 8 grey pixels.
inputs:
  pixels: {type: vector, size: 64, range: [0, 16], bins: 0}
hidden: [64]
outputs:
  digit: category
data: {train: {sample: digits}, test: 0.2}
training:
  {optimizer: adam, learning_rate: 0.01, schedule: linear, batch_size: 64, epochs: 20, weight_decay: 0.001,
   early_stopping: false}
claims:
  It reads 19 in 20 of the digits that it has not seen:
    measured: accuracy >= 0.95
