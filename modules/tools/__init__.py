"""What is applied to a whole model from outside: comparing, monitoring, CUDA graphs and recomputation."""
