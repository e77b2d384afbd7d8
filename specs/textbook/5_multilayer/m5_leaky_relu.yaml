description: A leaky ReLU keeps a small slope below zero. From the dead unit's start, that is enough to recover.
inputs: {x: number}
hidden:
  - {activation: leaky_relu, weights: [1], bias: [-4]}
outputs:
  y: {type: number, weights: [1], bias: [0]}
data:
  train: {rows: [{x: 1, y: 0}, {x: 2, y: 0}, {x: 3, y: 1}]}
training: {optimizer: sgd, learning_rate: 0.05, batch_size: all, epochs: 5000, early_stopping: false}
claims:
  It comes back to life and fits the rows:
    measured: rmse < 0.01
    split: train
