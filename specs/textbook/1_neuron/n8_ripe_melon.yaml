description: One neuron learns a yes-or-no judgement from categories and numbers together. The melons are made up.
inputs:
  stem: category
  knock: category
  sugar: number
outputs:
  ripe: {type: binary, classes: [no, yes]}
data:
  train:
    rows:
      - {stem: curled, knock: dull, sugar: 11, ripe: yes}
      - {stem: curled, knock: dull, sugar: 8, ripe: yes}
      - {stem: curled, knock: dull, sugar: 5, ripe: no}
      - {stem: curled, knock: crisp, sugar: 12, ripe: yes}
      - {stem: curled, knock: crisp, sugar: 8, ripe: no}
      - {stem: straight, knock: dull, sugar: 12, ripe: yes}
      - {stem: straight, knock: dull, sugar: 8, ripe: no}
      - {stem: straight, knock: crisp, sugar: 14, ripe: yes}
      - {stem: straight, knock: crisp, sugar: 11, ripe: no}
      - {stem: straight, knock: crisp, sugar: 6, ripe: no}
  test:
    rows:
      - {stem: curled, knock: dull, sugar: 9, ripe: yes}
      - {stem: straight, knock: crisp, sugar: 9, ripe: no}
      - {stem: curled, knock: crisp, sugar: 13, ripe: yes}
      - {stem: straight, knock: dull, sugar: 6, ripe: no}
training: {optimizer: sgd, learning_rate: 1, batch_size: all, epochs: 300}
claims:
  It judges melons that it has not seen:
    measured: accuracy == 1
  A sweeter melon is never less likely to be ripe:
    increasing: {output: p(ripe), input: sugar}
    expect: proved
