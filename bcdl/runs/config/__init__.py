"""What a user asks for: the keys, their types, and the words that were typed."""
