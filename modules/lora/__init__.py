"""The LoRA layers of PEFT, as te_norms runs and merges them. Nothing here imports PEFT."""
