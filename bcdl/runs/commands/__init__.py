"""The steps of `train`, `eval`, `compress` and `run`, and what they share."""
