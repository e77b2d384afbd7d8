description: >-
  Word embeddings can be pooled, by their mean or (with `pool: max`) element by element.
  That fits text of any length, and loses the order of the words.
inputs:
  headline: {type: text, pool: mean, char_ngrams: 0}
outputs:
  news: binary
data:
  train:
    rows:
      - {headline: man bites dog, news: 1}
      - {headline: dog bites man, news: 0}
      - {headline: pig flies over the town, news: 1}
      - {headline: rain, news: 0}
claims:
  Texts of any length are told apart by their words:
    table:
      - {headline: pig flies over the town, news: 1}
      - {headline: rain, news: 0}
  The words in any order get the same answer:
    table:
      - {headline: town the over flies pig, news: 1}
  It learns who bites whom:
    measured: accuracy == 1
    split: train
    expect: refuted
