"""Shows that ten times the rows take at most ten times as long, on a GPU: `python ci/tenfold.py`."""

import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import te_norms as te

ROWS, WIDTH = 16384, 4096  # even the smaller input is larger than the L2 cache
E4M3 = torch.float8_e4m3fn


def workloads(rows: int) -> dict[str, Callable[[], object]]:
    x = torch.randn(rows, WIDTH, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(WIDTH, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    dy = torch.randn_like(x)
    current, mx = te.Float8CurrentScalingQuantizer(E4M3), te.MXFP8Quantizer(E4M3, columnwise=False)
    return {
        "rms_norm and backward": lambda: torch.autograd.grad(te.rms_norm(x, weight), (x, weight), dy),
        "gelu and backward": lambda: torch.autograd.grad(te.activation(x, "gelu"), x, dy),
        "add + layer_norm + MXFP8": lambda: te.layer_norm(x, weight, weight, residual=dy, quantizer=mx),
        "cast + transpose": lambda: current(x),
    }


def milliseconds(work: Callable[[], object]) -> float:
    """The median of single calls, each from an idle device, as a caller who waits for the result sees them."""
    times = []
    for _ in range(15):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times)


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device")
    small, large = ({name: milliseconds(work) for name, work in workloads(rows).items()} for rows in (ROWS, 10 * ROWS))
    print(f"{torch.cuda.get_device_name()}, width {WIDTH}: ms at {ROWS} rows, ms at {10 * ROWS}, ratio")
    for name in small:
        print(f"{name:26} {small[name]:8.3f} {large[name]:8.3f} {large[name] / small[name]:6.2f}")
    return 0 if all(large[name] <= 10 * small[name] for name in small) else 1


if __name__ == "__main__":
    sys.exit(main())
