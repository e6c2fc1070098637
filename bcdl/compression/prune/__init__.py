"""Stages that remove weights or whole channels."""
