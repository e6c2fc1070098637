"""Quantisation without training: each layer is refitted and rounded in turn, from a few hundred
inputs. docs/pretrained.md describes the method."""
