"""One norm, cast to FP8 once, feeds the q, k and v projections."""

import torch

import te_norms as te

projections = [te.Linear(256, 256, bias=False, params_dtype=torch.bfloat16) for _ in "qkv"]
where = {"device": projections[0].weight.device, "dtype": torch.bfloat16}
x, residual = (torch.randn(2, 64, 256, **where, requires_grad=True) for _ in range(2))
gamma = torch.ones(256, **where, requires_grad=True)

quantizer = te.Float8RowwiseQuantizer(torch.float8_e4m3fn)
normed, stream = te.rms_norm(x, gamma, residual=residual, quantizer=quantizer)
with te.autocast(recipe="rowwise"):
    q, k, v = (projection(normed) for projection in projections)
(stream + q * k + v).float().square().mean().backward()

print(normed)
print("gradient of gamma:", gamma.grad.dtype, tuple(gamma.grad.shape))
