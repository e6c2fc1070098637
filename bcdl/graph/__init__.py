"""A model as a list of ops: what each means, and rewrites that keep the outputs. No torch."""
