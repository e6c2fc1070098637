# What train, compress, eval and run share, so that an experiment works with each of them.
# `schema` holds every other key and its default: see bcdl/runs/config/schema.py.
defaults:
  - schema
  - _self_
  - model: bayes_compression
  - net: lenet300
  - data: mnist
  - augment: none
  - optimizer: adam
  - schedule: linear
  - experiment: null
