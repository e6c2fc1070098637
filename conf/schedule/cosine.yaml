# The rate falls along half a cosine to 0.
_target_: bcdl.training.schedules.Cosine
warmup: 0.0 # the share of the run in which it first rises from 0
