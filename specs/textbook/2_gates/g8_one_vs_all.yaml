description: >-
  Four classes take four sigmoid outputs, each trained to tell its own class from the rest.
  Nothing ties them together, so the largest decides.
inputs:
  features: {type: vector, size: 2, range: [-3, 3], bins: 0}
hidden: [16, 16]
outputs:
  kind: {type: category, classes: [pedestrian, car, motorcycle, truck], activation: sigmoid}
data:
  train: {generate: blobs, rows: 200}
  test: {generate: blobs, rows: 200}
training: {optimizer: momentum, learning_rate: 0.05, batch_size: all, epochs: 100, early_stopping: false}
claims:
  Two hidden layers and four outputs learn the four classes:
    measured: accuracy >= 0.97
  The outputs are always one-hot:
    always: sum(round(p(kind))) == 1
    expect: refuted
  The outputs always sum to 1:
    always: sum(p(kind)) == 1
    within: 0.1
    expect: refuted
  Whatever no other output claims is a truck:
    always: kind == "truck"
    where: max(p(kind)[:3]) < 0.5
    expect: refuted
  It is a truck when that output is the largest:
    always: (kind == "truck") == (argmax(logit(kind)) == 3)
    expect: proved
