description: >
  A convolutional network in the style of LeNet, for handwritten digits from MNIST (LeCun, Cortes and Burges).
  The columns pixel0 to pixel783 hold 28 by 28 grey pixels, and `digit` the label. Name the directory that
  holds the two files with --data-dir.
inputs:
  pixels: {type: vector, columns: pixel*, range: [0, 255], shape: [28, 28, 1]}
hidden:
  - {type: conv2d, filters: 16, kernel_size: 5}
  - max_pool
  - {type: conv2d, filters: 32, kernel_size: 5}
  - max_pool
  - 128
outputs:
  digit: {type: category, classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}
data:
  train: mnist-train.parquet
  test: mnist-test.parquet
training:
  epochs: 6
  augmentation: {shift: 2}
  early_stopping: false
claims:
  It misreads at most 0.8% of new digits:
    measured: accuracy >= 0.992
  Its probabilities can be relied on:
    measured: log_loss <= 0.03
