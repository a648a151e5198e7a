"""The stage between a QKV projection and attention: the split into heads, QK-norm and rotary embeddings."""
