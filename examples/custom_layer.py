"""An FP8 linear layer of one's own: an autograd Function with three `scaled_matmul`s."""

import torch

import te_norms as te


class FP8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, quantizers):
        quantize_input, quantize_weight, ctx.quantize_gradient = quantizers
        x8, weight8 = quantize_input(x), quantize_weight(weight)
        # Backward reads only the transposes, so only those are saved.
        tensors, ctx.tensor_objects = te.prepare_for_saving(x8.T.without_transpose(), weight8.T.without_transpose())
        ctx.save_for_backward(*tensors)
        return te.scaled_matmul(x8, weight8, bias=bias)

    @staticmethod
    def backward(ctx, dy):
        x8_t, weight8_t = te.restore_from_func_ctx(ctx)
        dy8 = ctx.quantize_gradient(dy)
        dx = te.scaled_matmul(dy8, weight8_t)  # dy @ weight
        dweight = te.scaled_matmul(dy8.T, x8_t, out_dtype=weight8_t.dtype)  # dy.T @ x
        return dx, dweight, dy.reshape(-1, dy.shape[-1]).sum(0, dtype=torch.float32), None


class CustomLinear(torch.nn.Linear):
    """`quantizers` are for the input, the weight and the output's gradient."""

    def __init__(self, in_features, out_features, quantizers, **where):
        super().__init__(in_features, out_features, **where)
        self.quantizers = quantizers

    def forward(self, x):
        return FP8Linear.apply(x, self.weight, self.bias, self.quantizers)


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    by_row = te.Float8RowwiseQuantizer(torch.float8_e4m3fn)
    layer = CustomLinear(64, 32, (by_row, by_row, by_row), device=device)
    x = torch.randn(4, 50, 64, device=device)
    target = x @ torch.randn(64, 32, device=device) / 8

    optimizer, losses = torch.optim.SGD(layer.parameters(), lr=4.0), []
    for _ in range(20):
        loss = torch.nn.functional.mse_loss(layer(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print("the loss fell tenfold:", losses[-1] < losses[0] / 10)


if __name__ == "__main__":
    main()
