# The rate never falls.
_target_: bcdl.training.schedules.Steps
