description: When inputs share a scale, the size of a weight, whatever its sign, says how much its input matters.
inputs:
  strong: {type: number, range: [0, 1]}
  weak: {type: number, range: [0, 1]}
outputs:
  eager: {type: binary, activation: step, weights: [-3, 1], threshold: [-2]}
  choosy: {type: binary, activation: step, weights: [-3, 1], threshold: [-1]}
claims:
  The input with weight 1 moves the sum by less than 2:
    ignores: {output: logit(eager), input: weak}
    within: 2
    expect: proved
  The input with weight -3 moves the sum by less than 2:
    ignores: {output: logit(eager), input: strong}
    within: 2
    expect: refuted
  Whatever fires the higher threshold fires the lower one:
    always: eager
    where: choosy
    expect: proved
  Whatever fires the lower threshold fires the higher one:
    always: choosy
    where: eager
    expect: refuted
