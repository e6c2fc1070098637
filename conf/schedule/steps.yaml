# The rate falls in steps.
_target_: bcdl.training.schedules.Steps
at: [0.5, 0.75] # shares of the run
factor: 0.1
