# Needs the Adult census table (Becker and Kohavi, UCI): nnspec check income.yaml --data-dir DIRECTORY
description: Whether a person earns over 50,000 dollars a year, from census answers.
inputs:
  age: {type: number, range: [17, 90]}
  hours: {type: number, column: hours_per_week}
  capital_gain: number
  capital_loss: number
  education: category
  marital_status: category
  occupation: category
  workclass: category
hidden: [64, 64]
outputs:
  income: {type: binary, classes: ["<=50K", ">50K"]}
data: {train: adult-train.parquet, test: adult-test.parquet}
claims:
  at most 15% of test rows are wrong:
    measured: accuracy >= 0.85
  its probabilities beat the base rate by far:
    measured: log_loss <= 0.33
