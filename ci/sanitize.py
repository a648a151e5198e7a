"""Launches every kernel at ragged sizes, for compute-sanitizer to watch. Run it once alone to fill Triton's cache.

python ci/sanitize.py
compute-sanitizer --error-exitcode 1 --tool memcheck python ci/sanitize.py
compute-sanitizer --error-exitcode 1 --tool racecheck python ci/sanitize.py
"""

import os
import re
import sys
from pathlib import Path
from unittest import mock

os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # so that each tensor is an allocation with ends of its own
ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402

import te_norms as te  # noqa: E402
from te_norms.activations.dispatch import activation_backward, activation_forward  # noqa: E402
from te_norms.activations.searched import searched_backward, searched_forward  # noqa: E402
from te_norms.activations.types import ACTIVATIONS  # noqa: E402
from te_norms.adapters.types import Pair, Placement  # noqa: E402
from te_norms.gemm import direct, hopper  # noqa: E402
from te_norms.gemm.availability import current_capabilities  # noqa: E402
from te_norms.gemm.through_activation import gradient_through_activation  # noqa: E402
from te_norms.modules.block.adapter import Adapter  # noqa: E402
from te_norms.norms.dispatch import norm_forward, norm_rebuild  # noqa: E402
from te_norms.norms.types import NormOptions  # noqa: E402
from te_norms.quantization.cast import cast, cast_joined  # noqa: E402
from te_norms.quantization.peaks import WithPeaks, unknown_peaks  # noqa: E402
from te_norms.quantization.slots import Slot  # noqa: E402
from te_norms.rope.dispatch import heads_backward, heads_forward  # noqa: E402
from te_norms.rope.types import Heads  # noqa: E402
from te_norms.runtime.launch import Launch  # noqa: E402
from te_norms.runtime.steps import launched_together  # noqa: E402
from te_norms.testing.properties.stages import linear_plan  # noqa: E402
from tests.block.test_gemm_ending import chain_for, drawn  # noqa: E402
from tests.gemm.test_matmul import E4M3, QUANTIZERS  # noqa: E402

ROWS, WIDTH, REREAD, WIDE = 133, 200, 9001, 16403


def randn(*shape: int, device: str) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16).to(device).requires_grad_()


def run_stages(setup: str, hidden: int, device: str) -> None:
    """The padded operands of a gated MLP."""
    plan, options, act = linear_plan(setup), NormOptions(True, 1e-5), ACTIVATIONS["swiglu"]
    x, vector = randn(ROWS, WIDTH, device=device), randn(WIDTH, device=device)
    slot = (torch.zeros(1, device=device), torch.zeros(1, device=device)) if "delayed" in setup else (None, None)
    out, summed, mean, rstd = norm_forward(options, plan.input, x.dtype, x, x, vector, vector, *slot)
    norm_rebuild(options, plan.input_rebuild, summed, mean, rstd, vector, vector, out.scale)
    with launched_together("sums"), launched_together("casts"):
        held = [cast(plan.gradient, each, *slot) for each in (x, x[:70, :72])]
    del held
    if setup == "blockwise":
        cast(plan.weight, x, *slot)
    cast_joined(plan.weight, x, x[:70], x[:3], *slot)
    heads = Heads(2, 1, 1, hidden, rotary=48, norm="LayerNorm" if "delayed" in setup else None)
    qkv, table, gain = randn(ROWS, 4 * hidden, device=device), x[:19, :48], vector[:hidden]
    split, sums = heads_forward(heads, qkv, *[gain] * 4, table, table), (heads.norm and x.dtype,) * 4
    heads_backward(heads, plan.gradient, sums, *split, qkv, gain, gain, table, table, *slot)
    halves, dy = randn(ROWS, 2 * hidden, device=device), randn(ROWS, hidden, device=device)
    out = activation_forward(act, plan.input, halves, None, None, *slot)
    activation_backward(act, plan.gradient, plan.input_rebuild, dy, halves, None, None, out.scale, *slot)


def run_searches(device: str) -> None:
    """With peaks that rule nothing out, so that every segment is read."""
    plan, act = linear_plan("current"), ACTIVATIONS["swiglu"]
    x, dy = (WithPeaks(each, unknown_peaks(each)) for each in (randn(ROWS, n, device=device) for n in (512, 256)))
    scale = searched_forward(act, plan.input, x).scale
    searched_backward(act, plan.gradient, plan.input_rebuild, dy, x, scale)


def run_ops(rows: int, width: int, device: str) -> None:
    x, residual, vector = (randn(*shape, device=device) for shape in ((rows, width), (rows, width), (width,)))
    y, h = te.layer_norm(x, vector, vector, residual=residual)
    y = te.poly_norm(y, randn(3, device=device), randn(1, device=device))
    torch.autograd.backward((y, h), (x.detach(), residual.detach()))


def run_unpadded_casts(device: str) -> None:
    x, quantizer = randn(ROWS, WIDTH, device=device), te.MXFP8Quantizer(torch.float8_e4m3fn)
    quantizer(x).dequantize()
    te.poly_norm(x, randn(3, device=device), randn(1, device=device), quantizer=quantizer)


def run_losses(device: str) -> None:
    x, target = randn(ROWS, WIDTH, device=device), torch.arange(ROWS, device=device)
    te.cross_entropy(x, target, label_smoothing=0.1).backward()
    te.linear_cross_entropy(x, randn(203, WIDTH, device=device), target, recipe="current").backward()


def run_experts(device: str) -> None:
    """Empty, one-row and ragged groups, and skipped choices. On Hopper this runs the grouped GEMM too."""
    index = torch.tensor([0] * 300 + [2] + [3] * 130 + [4] * 9)[torch.randperm(440)].view(-1, 2).to(device)
    x, weights = randn(220, WIDTH, device=device), randn(220, 2, device=device)
    experts = te.Experts(4, WIDTH, 72, params_dtype=x.dtype, device=device)
    layer = te.GroupedLinear(4, WIDTH, 136, params_dtype=x.dtype, device=device)
    for recipe in ("current", "rowwise", "blockwise"):
        with te.autocast(recipe=recipe):
            results = experts(x, index, weights), layer(x, [131, 0, 1, 88])
        torch.autograd.backward(results, [result.detach() for result in results])
    with te.autocast(recipe="current"):  # whole segments, so that the GEMMs write peaks
        te.Experts(4, WIDTH, 128, params_dtype=x.dtype, device=device)(x, index, weights).backward(x.detach())
    rows, places = te.moe_permute(x, index.int(), -1, map_type="index")
    te.moe_unpermute(rows, places, weights, map_type="index").backward(x.detach())


def run_stored_weights(device: str) -> None:
    """Joined parts with two adapters, with dropout and without."""
    for recipe, dropout in (("current", 0.0), ("blockwise", 0.1)):
        with te.quantized_model_init(recipe=recipe):
            parts = {"a": 128, "b": 256}
            layer = te.Linear(WIDTH, 384, parameters_split=parts, params_dtype=torch.bfloat16, device=device)
        pairs = [Pair(randn(rank, WIDTH, device=device), randn(130, rank, device=device)) for rank in (5, 72)]
        adapters = tuple(Adapter(pair, Placement(2.0, row, dropout)) for pair, row in zip(pairs, (0, 254), strict=True))
        with te.autocast(recipe=recipe):
            y = layer.requires_grad_(False)(randn(ROWS, WIDTH, device=device), _adapters=adapters)
        y.backward(y.detach())


def run_scale_update(device: str) -> None:
    """From a loaded pending amax, since a step would bring cuBLAS under the sanitizer too."""
    layer = te.Linear(16, 16, device=device)
    te.set_recipe(layer, te.recipe.DelayedScaling(amax_history_len=1030))
    state = layer.state_dict()
    state["_extra_state"][:, 2] = 1.0
    layer.load_state_dict(state)
    te.update_scales(layer)


def run_hopper_gemms() -> None:
    """Ragged tiles, several for each program."""
    for first, second in (("tensor", "tensor"), ("row", "row"), ("1x128", "128x128"), ("1x128", "1x128")):
        fast = first == "tensor"
        a, b = (QUANTIZERS[name](E4M3)(randn(rows, 656, device="cuda")) for name, rows in ((first, 600), (second, 200)))
        with mock.patch.object(
            direct, "gemm_for", lambda problem, kernel, _, fast=fast: hopper.Gemm(problem, kernel, 2, not fast)
        ):
            te.scaled_matmul(a, b, bias=randn(200, device="cuda"), fast_accumulation=fast)
    with te.autocast(recipe="current"), torch.no_grad():  # the first GEMM writes peaks
        te.LayerNormMLP(WIDTH, 256, params_dtype=torch.bfloat16)(randn(300, WIDTH, device="cuda"))
    for chain in (chain_for("gelu", sums=torch.float32), chain_for("swiglu", rule="pow2")):
        slot = Slot(*torch.ones(2, 1, device="cuda")) if chain.product.route == "tensor" else Slot()
        with mock.patch.object(direct, "gemm_for", lambda problem, kernel, _: hopper.Gemm(problem, kernel, 2, False)):
            gradient_through_activation(chain, *drawn(chain, 300, 256, WIDTH, "cuda"), slot.scale, slot)


def launch_everything(device: str) -> set[str]:
    """Returns the names of the kernels that ran."""
    with mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__) as launches:
        with torch.no_grad():
            for setup, hidden in (
                ("delayed, first step", 72),
                ("rowwise", 80),
                ("blockwise", 72),
                ("mxfp8, swizzled", 128),
            ):
                run_stages(setup, hidden, device)
            run_searches(device)
        run_ops(ROWS, WIDTH, device)
        run_ops(ROWS, REREAD, device)
        run_ops(3, WIDE, device)
        run_unpadded_casts(device)
        run_losses(device)
        run_experts(device)
        run_stored_weights(device)
        run_scale_update(device)
    return {call.args[0].kernel.fn.__name__ for call in launches.call_args_list}


def every_kernel() -> set[str]:
    sources = (path.read_text() for name in ("te_norms", "quantization") for path in (ROOT / name).rglob("*.py"))
    return {name for source in sources for name in re.findall(r"@(?:triton\.)?jit.*\ndef (\w+_kernel)\(", source)}


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device")
    launched = launch_everything("cuda")
    if current_capabilities().block_gemm:
        run_hopper_gemms()
        launched.add("hopper_gemm_kernel")
    torch.cuda.synchronize()
    if missing := every_kernel() - launched:
        sys.exit(f"never launched: {', '.join(sorted(missing))}")
    print(f"launched all {len(launched)} kernels: {', '.join(sorted(launched))}")


if __name__ == "__main__":
    main()
