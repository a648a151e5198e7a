"""FP8 checkpoints of transformers models, in the formats that servers read.

Functions import transformers and safetensors as they run, since `import te_norms` must work without them.
"""
