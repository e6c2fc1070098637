"""Turning a layer's floats into integers and steps: to the nearest, or with error feedback."""
