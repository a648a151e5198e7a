"""Compiles every kernel family for one GPU, with none present: `python -m tests.offline_compile sm_90`.

It prints the kernels' names. Triton lets one target's FP8 conversions leak into the next, so each needs a process.
"""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

import te_norms as te
from te_norms.gemm.problem import Problem
from te_norms.quantization.spec import TENSOR
from te_norms.runtime.device import assume_capabilities, target_capabilities
from te_norms.runtime.launch import DIRECT, Launch

E4M3, E5M2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2


class AbsentDriver:
    def __init__(self, name):
        self.target = GPUTarget("hip", name, 64) if name.startswith("gfx") else GPUTarget("cuda", int(name[3:]), 32)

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


def compile_only(launch, _programs, arguments):
    compiled = launch.kernel.warmup(*arguments, *launch.constants, grid=(1,), **launch.options)
    if "cubin" in compiled.asm and triton.runtime.driver.active.target.arch == 90:
        check_no_cast_is_merged(compiled)
    print(compiled.name)


def no_gemm(a, b, *arguments):
    return torch.zeros(a.shape[0], b.shape[1], dtype=next(arg for arg in arguments if isinstance(arg, torch.dtype)))


def run_every_family(recipes):
    x = torch.zeros(32, 256, dtype=torch.bfloat16, requires_grad=True)
    for recipe in recipes:
        mlp = te.LayerNormMLP(256, 128, activation="swiglu", params_dtype=x.dtype, device="cpu")
        with te.autocast(recipe=recipe):
            y, h = mlp(x, residual=x)
        (y + h).sum().backward()
        te.update_scales(mlp)
    te.Float8CurrentScalingQuantizer(E5M2)(x).dequantize()
    te.activation(x, "gelu_exact", quantizer=te.MXFP8Quantizer(E4M3))
    te.rms_norm(x, quantizer=te.Float8BlockQuantizer(E4M3, block_scaling_dim=1, columnwise=False))
    te.layer_norm(x[:4, :1], x[0, :1], x[1, :1], casting_mode="none").sum().backward()
    one = te.MXFP8Quantizer(E4M3)(x[:1, :1])  # nearly all of its padded tile is a constant zero
    te.scaled_matmul(one, one)
    long = torch.zeros(2, 9000, requires_grad=True)
    te.layer_norm(long, long[0], long[1]).sum().backward()
    wide = torch.zeros(2, 20000, requires_grad=True)
    te.rms_norm(wide).sum().backward()
    for rows in (x, wide):
        te.poly_norm(rows, torch.ones(3, requires_grad=True), torch.ones(1, requires_grad=True)).sum().backward()


def check_hopper_gemm():
    """It must use the FP8 tensor cores, and not spill."""
    from te_norms.gemm import hopper

    for blocks in hopper.SCALINGS:
        fast = blocks[0] == TENSOR
        problem = Problem(256, 256, 256, (torch.float8_e5m2, torch.float8_e4m3fn, torch.bfloat16), blocks, fast, fast)
        code = machine_code(hopper.compile_for(problem, counted=not fast))
        assert "QGMMA" in code and "LDL" not in code, blocks


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentDriver(sys.argv[1]))
    Launch._through_triton = compile_only
    torch._scaled_mm = torch._scaled_mm_v2 = no_gemm
    with assume_capabilities(target_capabilities(sys.argv[1])):
        run_every_family(sys.argv[2:] or ["delayed"])
    if sys.argv[1] == "sm_90" and DIRECT:
        check_hopper_gemm()
