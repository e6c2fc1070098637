# The rate holds for half of the run, and then falls in a line to 0.
