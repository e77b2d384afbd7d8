description: >
  Handwritten digits from MNIST (LeCun, Cortes and Burges): 28 by 28 grey pixels in the columns pixel0 to
  pixel783, and the label in `digit`. Name the directory that holds the two files with --data-dir.
inputs:
  pixels: {type: vector, columns: pixel*, size: 784, range: [0, 255]}
hidden: [{type: dropout, rate: 0.2}, 256, 128]
outputs:
  digit: {type: category, classes: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}
data:
  train: mnist-train.parquet
  test: mnist-test.parquet
claims:
  It misreads at most 2% of new digits:
    measured: accuracy >= 0.98
  Its probabilities can be relied on:
    measured: log_loss <= 0.08
