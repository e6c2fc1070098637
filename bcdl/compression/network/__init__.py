"""What is compressed: a module with its weights, as a graph or as the user's own class."""
