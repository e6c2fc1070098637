"""Comparing a network with its model, for every choice and for the verdict."""
