"""Cross-entropy on logits as they are, with its gradient written through the quantizing store."""
