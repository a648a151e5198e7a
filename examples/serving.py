"""An inference layer: the add, the norm and a per-token cast in one kernel, then an FP8 matrix product."""

import torch

import te_norms as te

where = {"device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": torch.bfloat16}
quantizer = te.Float8RowwiseQuantizer(torch.float8_e4m3fn, columnwise=False)
gamma, weight = torch.ones(256, **where), torch.randn(512, 256, **where)
fp8_weight = quantizer(weight)

with torch.inference_mode():
    x, residual = torch.randn(16, 256, **where), torch.randn(16, 256, **where)
    tokens, residual = te.fused_add_rms_norm_(x, residual, gamma, quantizer=quantizer)
    y = te.scaled_matmul(tokens, fp8_weight)

    exact = x.float() @ weight.float().T  # x now holds the norm
    print("scales:", tuple(tokens.scale_inv.shape))
    print(f"relative error: {(y - exact).norm() / exact.norm():.2f}")
