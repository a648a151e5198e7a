"""The adapter stage: the thin products of a layer's low-rank adapters, with their dropout."""
