# As own_data, with a net for sound unless another is chosen.
defaults:
  - own_data
  - override /net: conv1d
