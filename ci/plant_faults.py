"""Plants faults, one at a time, in a temporary copy of the tree, and shows that the tests catch each.

    python ci/plant_faults.py [--skip-baseline] [WORD ...]

With words, only the faults whose names contain one of them are planted.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Fault(NamedTuple):
    name: str
    path: str
    right: str
    wrong: str
    selection: str  # for pytest's -k; it only saves time
    tests: str = "tests/properties"


FAULTS = (
    Fault(
        "a routing weight missing from the experts' backward",
        "te_norms/activations/backward_tiles.py",
        "grad, y = grad * factor[:, None], y * factor[:, None]",
        "grad, y = grad * factor[:, None], y",
        "kernels and (grouped_activation or experts_equal)",
    ),
    Fault(
        "the scales of another slab",
        "quantization/stack_tiles.py",
        "scales = part.matrix * _block_scale_count(part.height, width, FORMAT)",
        "scales = part.group * _block_scale_count(part.height, width, FORMAT)",
        "kernels and grouped",
    ),
    Fault(
        "a rotation that is not transposed in backward",
        "te_norms/rope/kernels.py",
        "x[1] * (sin[1] if TRANSPOSED else sin[0])",
        "x[1] * sin[0]",
        "kernels and heads_match",
    ),
    Fault(
        "a short amax buffer",
        "quantization/sink.py",
        "zeros(each.numel(), device)",
        "zeros(each.numel() - 1, device)",
        "kernels and quantizer_equals",
    ),
    Fault(
        "a short buffer of partial sums",
        "quantization/tiles.py",
        "ceil_div(rows, self.rows_per_sum)",
        "max(rows // self.rows_per_sum, 1)",
        "kernels and cast_stage",
    ),
    Fault(
        "a dropped store mask",
        "te_norms/norms/forward_kernels.py",
        "tl.store(rstds + row, rstd, row < rows)",
        "tl.store(rstds + row, rstd)",
        "kernels and norm_matches",
    ),
    Fault(
        "a dropped load mask",
        "quantization/cast_kernels.py",
        "        values = load_tile(x, stride, row, col, mask)\n",
        "        values = load_tile(x, stride, row, col, (row < rows)[:, None])\n",
        "kernels and quantizer_equals",
    ),
    Fault(
        "padding lanes in the variance",
        "te_norms/norms/forward_kernels.py",
        "tl.where(masks[i], deviation, 0.0)",
        "deviation",
        "kernels and norm_matches",
    ),
    Fault(
        "truncation for rounding",
        "quantization/codec.py",
        "(bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED",
        "bits >> DROPPED",
        "kernels and every_bf16 and software",
    ),
    Fault(
        "floor for ceiling",
        "quantization/codec.py",
        "(bits + MANTISSA) >> 23",
        "bits >> 23",
        "kernels and every_bf16 and ceil",
    ),
    Fault(
        "a scale that is rounded twice",
        "quantization/reference.py",
        "torch.full_like(amax, encoding.max) / amax",
        "encoding.max / amax",
        "torch and quantizer_equals",
    ),
    Fault(
        "an infinity hidden by saturation",
        "quantization/codec.py",
        "tl.fma(values, 0.0, values)",
        "values",
        "kernels and non_finite",
    ),
    Fault(
        "a fused cast that skips the rounding to bf16",
        "quantization/store.py",
        "round_to(tiles[i], FORMAT.dtype)",
        "tiles[i]",
        "kernels and activation_fusion",
    ),
    Fault(
        "a wrong swizzle", "quantization/store.py", "i % 128 // 32 * 4", "i % 64 // 32 * 4", "kernels and cast_stage"
    ),
    Fault(
        "a lost residual gradient",
        "te_norms/norms/backward_kernels.py",
        "dx += added[i]",
        "dx += added[i] * 0.0",
        "kernels and norm_matches",
    ),
    Fault(
        "a weight offset missing from backward",
        "te_norms/norms/launchers.py",
        'NormConstants(options.weight_offset, "float32", "float32")',
        'NormConstants(0.0, "float32", "float32")',
        "kernels and norm_matches",
    ),
    Fault(
        "an overwritten incoming gradient",
        "te_norms/norms/torch_path.py",
        "dx += as_matrix(dsummed)",
        "dx = as_matrix(dsummed).add_(dx)",
        "torch and (norm_matches or caller_keeps)",
    ),
    Fault(
        "a term missing from GELU's slope",
        "te_norms/activations/functions.py",
        "(3 * GELU_CUBIC)",
        "GELU_CUBIC",
        "kernels and activation_matches",
    ),
    Fault(
        "a stale scale",
        "quantization/delayed_kernel.py",
        "FLOAT32_MAX), seen)",
        "FLOAT32_MAX), seen & (tl.load(scale + slot, seen, other=0.0) == 0))",
        "kernels and delayed_scaling",
    ),
    Fault(
        "an infinite amax in the history",
        "quantization/delayed_update.py",
        " & pending.isfinite()",
        "",
        "torch and delayed_scaling",
    ),
    Fault(
        "scales that wait for the model's hook",
        "quantization/cohort.py",
        "if _is_overdue(state, cohort, rule, group, purpose):",
        "if False:",
        "torch and delayed_scaling",
    ),
    Fault(
        "an evaluation that trusts stale scales",
        "quantization/store.py",
        "tl.where((-given <= scale * FIT_MOST) & ",
        "tl.where(",
        "kernels and delayed_scaling",
    ),
    Fault(
        "a launch-cache key without alignment",
        "te_norms/runtime/launch.py",
        "pointer_to(argument.dtype, not address % 16)",
        "pointer_to(argument.dtype, True)",
        "",
        "tests/runtime/test_launch.py",
    ),
    Fault(
        "pooled tensors that overlap",
        "te_norms/runtime/pools.py",
        "life.start < other.stop",
        "life.start < other.start",
        "pooled",
        "tests/runtime/test_replay.py",
    ),
    Fault(
        "a launch-cache key without the device",
        "te_norms/runtime/launch.py",
        "(self._variant, examples, device)",
        "(self._variant, examples)",
        "",
        "tests/runtime/test_launch.py",
    ),
    Fault(
        "a recording that forgets its branches",
        "te_norms/runtime/recorder.py",
        "if not ({condition}): return None",
        "if not ({condition}): pass",
        "branch or pooled",
        "tests/runtime/test_replay.py",
    ),
    Fault(
        "zeros that are handed out twice",
        "te_norms/runtime/pools.py",
        "slab, address + size + -size % _ZEROS_ALIGNMENT, end",
        "slab, address, end",
        "pooled",
        "tests/runtime/test_replay.py",
    ),
)


def copy_tree(target: Path) -> None:
    for name in ("te_norms", "quantization", "modules", "tests"):
        shutil.copytree(ROOT / name, target / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", target)
    with (target / "te_norms/testing/runner.py").open("a") as runner:
        runner.write("MAX_SHRINKING_SECONDS = 0\n")  # any failing example will do


def run_tests(tree: Path, tests: str, selection: str) -> tuple[int, str]:
    """pytest's exit status, and its first failure or else its last line."""
    command = [sys.executable, "-m", "pytest", "-xq", "-rf", "--tb=short", tests, "-k", selection]
    result = subprocess.run(command, cwd=tree, capture_output=True, text=True)
    lines = (result.stdout + result.stderr).strip().splitlines() or [""]
    failure = [next((line for line in lines if line.startswith(start)), "") for start in ("FAILED", "E  ")]
    return result.returncode, "\n".join(f"    {line[:160]}" for line in (failure if failure[0] else lines[-1:]))


def is_caught(tree: Path, fault: Fault) -> bool:
    path = tree / fault.path
    source = path.read_text()
    if source.count(fault.right) != 1:
        print(f"NOT PLANTED {fault.name}: {fault.path} has {fault.right!r} {source.count(fault.right)} times")
        return False
    path.write_text(source.replace(fault.right, fault.wrong))
    status, evidence = run_tests(tree, fault.tests, fault.selection)
    path.write_text(source)
    print(f"{'caught' if status == 1 else 'MISSED'} {fault.name}\n{evidence}", flush=True)
    return status == 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--skip-baseline", action="store_true", help="the tests are known to pass without a fault")
    arguments = parser.parse_args()
    faults = [fault for fault in FAULTS if any(word in fault.name for word in arguments.words or [""])]
    if not faults:
        parser.error(f"no fault's name contains any of {arguments.words}")
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        copy_tree(tree)
        for tests in () if arguments.skip_baseline else sorted({fault.tests for fault in faults}):
            status, evidence = run_tests(tree, tests, "")
            if status != 0:
                print(f"{tests} fails with no fault planted\n{evidence}")
                return 2
        caught = sum(is_caught(tree, fault) for fault in faults)
    print(f"{caught} of {len(faults)} faults caught")
    return 0 if caught == len(faults) else 1


if __name__ == "__main__":
    sys.exit(main())
