"""Stages that train a quantised network: its integers, or only its steps and biases."""
