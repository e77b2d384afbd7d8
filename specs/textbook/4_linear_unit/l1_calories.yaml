description: A linear unit is a straight line. Its weight is the slope, and its bias is the intercept.
inputs:
  sugars: {type: number, range: [0, 15]}
outputs:
  calories: {type: number, weights: [2.5], bias: [90]}
claims:
  It computes y = wx + b:
    always: calories == 2.5 * sugars + 90
    expect: proved
  5 g of sugar gives 102.5 calories:
    table: [{sugars: 5, calories: 102.5}]
  No sugar gives the intercept, and each gram adds the slope:
    table: [{sugars: 0, calories: 90}, {sugars: 1, calories: 92.5}, {sugars: 2, calories: 95}]
