"""A torch module as a program, and a program as a torch module."""
