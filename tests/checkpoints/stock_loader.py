"""Loads each folder with transformers alone, and saves what it holds beside it: `python stock_loader.py FOLDER ...`."""

import sys

import torch
import transformers

if __name__ == "__main__":
    for folder in sys.argv[1:]:
        method = transformers.AutoConfig.from_pretrained(folder).quantization_config["quant_method"]
        decoding = transformers.FineGrainedFP8Config if method == "fp8" else transformers.CompressedTensorsConfig
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, quantization_config=decoding(dequantize=True), output_loading_info=True
        )
        assert not any(report.values()), report
        assert model.float()(torch.arange(8)[None]).logits.isfinite().all()
        torch.save(model.state_dict(), f"{folder}.pt")
    assert "te_norms" not in sys.modules
