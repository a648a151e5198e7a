"""A residual MLP block from small ops, which `Sequential` fuses."""

import torch

import te_norms as te
from te_norms import ops

block = ops.Sequential(
    ops.MakeExtraOutput(),
    ops.RMSNorm(256),
    ops.Linear(256, 1024),
    ops.SwiGLU(),
    ops.Linear(512, 256),
).bfloat16()
te.set_recipe(block, "current")
print(block)

x = torch.randn(128, 256, device=block[1].weight.device, dtype=torch.bfloat16)
optimizer = torch.optim.SGD(block.parameters(), lr=1.0)
losses = []
for _ in range(5):
    y, skip = block(x)
    loss = (y + skip).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print("the loss fell:", losses[-1] < losses[0])
