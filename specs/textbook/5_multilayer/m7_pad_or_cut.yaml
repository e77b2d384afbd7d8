description: >-
  Text of any length fits a fixed input, as long as the longest training text. Shorter texts are padded
  with zero embeddings and longer ones are cut. Each word keeps its place, so order matters.
inputs:
  headline: {type: text, pool: concat, char_ngrams: 0}
outputs:
  news: binary
data:
  train:
    rows:
      - {headline: man bites dog, news: 1}
      - {headline: dog bites man, news: 0}
      - {headline: man bites shark, news: 1}
      - {headline: shark bites man, news: 0}
      - {headline: man flies, news: 1}
      - {headline: dog barks, news: 0}
claims:
  The same words in another order get another answer:
    table:
      - {headline: man bites dog, news: 1}
      - {headline: dog bites man, news: 0}
  A shorter text is padded:
    table:
      - {headline: man flies, news: 1}
      - {headline: dog barks, news: 0}
  A longer text is cut after three words:
    table:
      - {headline: man bites dog dog bites man dog bites man, news: 1}
      - {headline: dog bites man man bites dog man bites dog, news: 0}
