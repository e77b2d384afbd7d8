description: >
  Four kinds of vehicle in small colour photographs from CIFAR-10 (Krizhevsky, Nair and Hinton), in one
  directory per class. Name the directory that holds `vehicles` with --data-dir. The layers and the
  augmentation are those that `nnspec init` writes for these images.
inputs:
  picture: {type: image, size: [32, 32]}
hidden:
  - {type: conv2d, filters: 32, activation: linear, bias: false}
  - batch_norm
  - activation
  - {type: conv2d, filters: 32, activation: linear, bias: false}
  - max_pool
  - batch_norm
  - activation
  - {type: conv2d, filters: 64, activation: linear, bias: false}
  - max_pool
  - batch_norm
  - activation
  - {type: conv2d, filters: 128, activation: linear, bias: false}
  - max_pool
  - batch_norm
  - activation
  - {type: conv2d, filters: 128, activation: linear, bias: false}
  - batch_norm
  - activation
  - global_avg_pool
outputs:
  vehicle: {type: category, classes: [airplane, automobile, ship, truck]}
data:
  train: vehicles/train
  test: vehicles/test
training:
  augmentation: {shift: 4, flip: horizontal}
  early_stopping: false
claims:
  It classifies at least four in five new photographs correctly:
    measured: accuracy >= 0.8
  Its log loss is under half that of a guess:
    measured: log_loss < log(4) / 2
