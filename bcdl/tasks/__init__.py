"""What a model predicts, and how that is scored."""
