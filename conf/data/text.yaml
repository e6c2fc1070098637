# Your text in UTF-8, for net=hub: one example a line, or running text for a language model.
_target_: bcdl.data.text.load
path: null
length: 512  # the most tokens of an example; a language model's text is cut into such windows
limit: null  # examples, chosen at random; null is as many as hold 16,384 tokens
pairs: false  # each line is two texts with a tab between, as a reranker takes them
