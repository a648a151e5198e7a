"""The direct launch must never run a binary that Triton compiled for other arguments."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import make_backend  # noqa: E402
from triton.runtime.jit import JITFunction, create_function_from_signature  # noqa: E402

from te_norms.runtime import launch  # noqa: E402


def kernel(first, rest):
    pass


def tritons_own_key(arguments):
    function = JITFunction(kernel)
    binder = create_function_from_signature(
        function.signature, function.params, make_backend(GPUTarget("cuda", 90, 32))
    )
    return binder(*arguments)[1]


tensors = st.builds(
    lambda dtype, offset: torch.zeros(32, dtype=dtype)[offset:],
    st.sampled_from([torch.float32, torch.bfloat16, torch.float8_e4m3fn]),
    st.sampled_from([0, 1, 4, 16]),
)
values = st.none() | tensors | st.sampled_from([0, 1, 2, 16, 17, 32, 2**31 - 1, 2**31, 2**31 + 1, 2**40, 0.5, 1.0])


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from([0, 1]), values, values), min_size=2, max_size=8))
def test_each_call_runs_the_binary_that_triton_would_choose(monkeypatch, calls):
    ran, current = [], SimpleNamespace(device=0)

    def compile_and_run(_launch, _programs, arguments):
        binary = current.device, tritons_own_key(arguments)
        ran.append(binary)
        return SimpleNamespace(run=lambda *_: ran.append(binary), function=None, packed_metadata=None)

    with monkeypatch.context() as patch:
        patch.setattr(launch, "DIRECT", True)
        patch.setattr(launch.Launch, "_through_triton", compile_and_run)
        patch.setattr(torch._C, "_cuda_getDevice", lambda: current.device, raising=False)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
        cached = launch.Launch(None, (), 4)
        for current.device, first, second in calls * 2:
            for arguments in ((first, (16, None)), (16, (second, None))):
                cached(1, torch.device("cuda", current.device), arguments)
                assert ran[-1] == (current.device, tritons_own_key(arguments))
