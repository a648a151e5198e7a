"""A language model's head with its loss, in chunks of tokens."""
