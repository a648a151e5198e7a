"""Transformer Engine's attention modules and its TransformerLayer, over torch's own attention kernels."""
