"""Compiles every kernel family for one GPU, with none present: `python -m tests.runtime.offline_compile sm_90`.

It prints the kernels' names. Triton lets one target's FP8 conversions leak into the next, so each needs a process.
"""

import re
import subprocess
import sys
import tempfile
import warnings
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import te_norms as te
from te_norms.activations.search_kernel import search
from te_norms.activations.types import ACTIVATIONS
from te_norms.adapters.types import Pair, Placement
from te_norms.gemm import grouped, grouped_plain, hopper
from te_norms.gemm.problem import Ending, Variant
from te_norms.modules.block.adapter import Adapter
from te_norms.quantization.cast import cast_stack
from te_norms.quantization.groups import tables_for
from te_norms.quantization.outputs import Request
from te_norms.quantization.peaks import WithPeaks, unknown_peaks
from te_norms.quantization.sink import store_format
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, ROW, TENSOR, Spec
from te_norms.quantization.weight import FP8Weight
from te_norms.routing import sorting
from te_norms.runtime import building, compiler, driver
from te_norms.runtime.device import assume_capabilities, target_capabilities
from te_norms.runtime.launch import Launch

E4M3, E5M2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
ATTENTIONS = {"qk_norm_type": "LayerNorm", "rotary_pos_interleaved": True}, {}


class AbsentDriver:
    def __init__(self, name):
        warp = 64 if name.startswith("gfx9") else 32
        self.target = GPUTarget("hip", name, warp) if name.startswith("gfx") else GPUTarget("cuda", int(name[3:]), warp)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0


def machine_code(compiled):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", binary.name], text=True)


def check_no_cast_is_merged(compiled):
    """ptxas 12 can merge two FP8 casts into one word and leave another use of either undefined, so none may merge."""
    casts = re.findall(r"F2FP\.SATFINITE[^;]*;", machine_code(compiled))
    merged = [line for line in casts if not line.endswith("RZ ;")]
    assert not merged, f"{compiled.name}: {merged[:3]}"


class Loaded:
    """Takes the place of a kernel on the GPU, once `compiler.load` has accepted it."""

    def __init__(self, _cubin, name, *_):
        sys.stdout.write(name + "\n")  # in one piece, since threads compile side by side

    def launch(self, *_):
        pass


def compile_and_check(kernel, examples, options, compile_kernel=compiler.compile_kernel):
    compiled = compile_kernel(kernel, examples, options)
    if compiled.metadata.target.arch == 90 and "satfinite" in compiled.asm["ptx"]:  # disassembling is slow
        check_no_cast_is_merged(compiled)
    return compiled


def compile_only(launch, _programs, _device, arguments):
    print(compiler.compile_kernel(launch.kernel, arguments + launch.constants, launch.options).name)


def no_gemm(a, b, *arguments):
    return torch.zeros(a.shape[0], b.shape[1], dtype=next(arg for arg in arguments if isinstance(arg, torch.dtype)))


@mock.patch.object(sorting, "check_on_device", lambda *_: None)  # no kernel fills the tables
@mock.patch.object(grouped, "spans", lambda _: ())
def run_experts(recipe, x):
    """Without a `recipe` only a forward is in FP8, since each variant of the store is slow to compile."""
    index, weights = torch.zeros(len(x), 2, dtype=torch.int32), torch.ones(len(x), 2, requires_grad=True)
    with te.autocast(recipe is not None, recipe=recipe), mock.patch.object(grouped_plain, "spans", lambda _: ()):
        te.Experts(3, 256, 128, bias=True, params_dtype=x.dtype, device="cpu")(x, index, weights).backward(x.detach())
    with te.autocast(), torch.no_grad():
        te.GroupedLinear(3, 256, 16, bias=False, params_dtype=x.dtype, device="cpu")(x, torch.tensor([len(x), 0, 0]))
    rows, places = te.moe_permute(x, index, -1, map_type="index")
    te.moe_unpermute(rows, places, weights, map_type="index").backward(x.detach())


def run_stored_weights(x, stacked):
    """The kernels that read FP8 weights, and those of an adapter with dropout."""
    with te.quantized_model_init(), mock.patch.object(FP8Weight, "assign"):
        layer = te.Linear(256, 256, bias=False, parameters_split=("a", "b"), params_dtype=x.dtype, device="cpu")
    pair = Pair(*[torch.zeros(shape, requires_grad=True) for shape in ((8, 256), (256, 8))])
    with te.autocast():
        layer.requires_grad_(False)(x, _adapters=(Adapter(pair, Placement(2.0, 0, 0.1)),)).sum().backward()
    if stacked:
        transposed = Request(torch.float32, spec=layer.a_weight.spec, columnwise=True, pad=128)
        cast_stack(transposed, (layer.a_weight.codes,), 2, torch.ones(1))


def run_every_family(recipes, tokens):
    x = torch.zeros(tokens, 256, dtype=torch.bfloat16, requires_grad=True)
    for recipe in recipes:
        mlp = te.LayerNormMLP(256, 128, activation="swiglu", params_dtype=x.dtype, device="cpu")
        with te.autocast(recipe=recipe):
            y, h = mlp(x, residual=x)
        (y + h).sum().backward()
        te.update_scales(mlp)
    for recipe, options in zip(recipes[::2], ATTENTIONS, strict=False):
        attention = te.MultiheadAttention(256, 2, attention_dropout=0.0, params_dtype=x.dtype, device="cpu", **options)
        with te.autocast(recipe=recipe):
            attention(x[:, None], rotary_pos_emb=torch.zeros(tokens, 1, 1, 128)).sum().backward()
    run_experts(recipes[1] if recipes[1:] else None, x)
    run_stored_weights(x, stacked=bool(recipes[1:]))
    table, target = torch.zeros(203, 256, dtype=x.dtype, requires_grad=True), torch.zeros(tokens, dtype=torch.long)
    terms = {"label_smoothing": 0.1, "softcap": 30.0, "z_loss": 1e-4}
    te.linear_cross_entropy(x, table, target, recipe="current" if recipes[2:] else None, **terms).backward()
    te.Float8CurrentScalingQuantizer(E5M2)(x).dequantize()
    te.activation(x, "gelu_exact", quantizer=te.MXFP8Quantizer(E4M3))
    hidden = WithPeaks(x, unknown_peaks(x))
    search(ACTIVATIONS["gelu"], x.dtype, hidden, hidden, torch.zeros(1))
    groups = tables_for(torch.tensor([tokens]), tokens)._replace(slots=torch.zeros(tokens, dtype=torch.int32))
    search(ACTIVATIONS["swiglu"], x.dtype, hidden, None, torch.zeros(1), groups, torch.zeros(tokens, 1))
    te.rms_norm(x, quantizer=te.Float8BlockQuantizer(E4M3, block_scaling_dim=1, columnwise=False))
    te.layer_norm(x[:4, :1].clone(), x[0, :1], x[0, 1:2], casting_mode="none").sum().backward()
    one = te.MXFP8Quantizer(E4M3)(torch.zeros(1, 1))  # nearly all of its padded tile is a constant zero
    te.scaled_matmul(one, one)
    long = torch.zeros(tokens + 1, 9000, requires_grad=True)
    te.layer_norm(long, long[0], long[1]).sum().backward()
    wide = torch.zeros(tokens, 20000, requires_grad=True)
    te.rms_norm(wide).sum().backward()
    for rows in (x, wide):
        te.poly_norm(rows, torch.ones(3, requires_grad=True), torch.ones(1, requires_grad=True)).sum().backward()


def hopper_variants():
    with_groups = ((TENSOR, TENSOR), "rows"), ((BLOCK_1D, BLOCK_1D), "depth")
    for blocks, grouping in (*[(blocks, "none") for blocks in hopper.SCALINGS], *with_groups):
        fast = blocks[0] == TENSOR
        dtypes = torch.float8_e5m2, torch.float8_e4m3fn, torch.float32 if blocks[0] == ROW else torch.bfloat16
        variant = Variant(dtypes, blocks, fast, fast, grouping, low_rank=grouping == "none" and blocks[1] == BLOCK_2D)
        yield variant._replace(peaks=fast)
    for name, blocks, sums in (("gelu", (TENSOR, TENSOR), torch.float32), ("swiglu", (BLOCK_1D, BLOCK_2D), None)):
        request = Request(torch.bfloat16, False, Spec(torch.float8_e4m3fn, blocks[0], "pow2"), True, True, 128, sums)
        requests = request, request._replace(rowwise=False, sum_dtype=None)
        ending = Ending(
            ACTIVATIONS[name], *[store_format(each, True, target_capabilities("sm_90")) for each in requests]
        )
        yield Variant((*[torch.float8_e4m3fn] * 2, torch.bfloat16), blocks, False, False, ending=ending)


def check_hopper_gemm():
    """It must use the FP8 tensor cores, not spill, and agree with the host on its parameters."""
    for variant in hopper_variants():
        compiled, blocks = hopper.compile_for(variant), variant.blocks
        code = machine_code(compiled)
        assert "QGMMA" in code and "LDL" not in code, blocks
        compiler.load(compiled, hopper.parameter_codes(variant))
        copied = filter(None, hopper._copied(hopper.example_problem(variant)))
        for ours, tritons in zip(copied, compiled.metadata.tensordesc_meta, strict=True):
            assert list(hopper._staged_box(ours)) == list(tritons["block_size"]), blocks
            assert driver._SWIZZLES[ours.swizzle_bytes] == tritons["swizzle"], blocks


def main(target, *recipes):
    warnings.simplefilter("error", te.SlowPathWarning)
    warnings.filterwarnings("ignore", "FP8 is emulated")
    triton.runtime.driver.set_active(AbsentDriver(target))
    torch._scaled_mm = torch._scaled_mm_v2 = no_gemm
    if target.startswith("sm_"):
        compiler.launch_obstacle, compiler.compile_kernel, driver.Function = lambda _: None, compile_and_check, Loaded
    else:
        Launch._through_triton = compile_only
    with assume_capabilities(target_capabilities(target)):
        run_every_family(recipes, 32)
        binaries = len(building._functions)
        for tokens in (1, 7, 300) if binaries else ():
            run_every_family(recipes, tokens)
            assert len(building._functions) == binaries, f"{tokens} tokens needed another binary"
    if target == "sm_90":
        check_hopper_gemm()


if __name__ == "__main__":
    main(*sys.argv[1:])
