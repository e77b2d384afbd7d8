description: Each further input adds a term. These weights are the least-squares fit to the 80 Cereals table.
inputs:
  sugars: {type: number, range: [0, 15]}
  fiber: {type: number, range: [0, 14]}
  protein: {type: number, range: [1, 6]}
outputs:
  calories: {type: number, weights: [2.844, -3.470, 7.920], bias: [74.50]}
claims:
  Each input adds its own term:
    always: calories == 2.844 * sugars - 3.470 * fiber + 7.920 * protein + 74.50
    expect: proved
  Three inputs take four parameters:
    measured: parameters == 4
    expect: proved
