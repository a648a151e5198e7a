"""A direct launch must pass a kernel what `kernel[grid]` would, and run no binary that assumes more than is true."""

import struct
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import make_backend  # noqa: E402
from triton.runtime.jit import JITFunction, create_function_from_signature  # noqa: E402

import te_norms as te  # noqa: E402
from te_norms.runtime import building, compiler, driver, launch  # noqa: E402
from te_norms.runtime.layouts import leaves  # noqa: E402
from te_norms.runtime.replay import forget_recordings  # noqa: E402
from te_norms.runtime.slow_paths import warn_once  # noqa: E402
from tests.support.simulated_gpu import Driver  # noqa: E402

CPU = torch.device("cpu")
CODES = {"i32": "i", "i64": "q", "fp32": "f"}


def kernel(first, rest, rows):
    pass


KERNEL = JITFunction(kernel, do_not_specialize=["rows"])


def tritons_own_key(arguments):
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(KERNEL.signature, KERNEL.params, backend)(*arguments)[1]


tensors = st.builds(
    lambda dtype, offset: torch.zeros(32, dtype=dtype)[offset:],
    st.sampled_from([torch.float32, torch.bfloat16, torch.float8_e4m3fn]),
    st.sampled_from([0, 1, 4, 16]),
)
values = st.none() | tensors | st.sampled_from([0, 1, 2, 16, 17, 32, 2**31 - 1, 2**31, 2**31 + 1, 2**40, 0.5, 1.0])


@pytest.fixture
def nothing_built(monkeypatch):
    def forget():
        for cache in (warn_once, compiler.launch_obstacle):
            getattr(cache, "cache_clear", list)()
        forget_recordings()

    forget()
    monkeypatch.setattr(building, "_functions", {})
    yield
    monkeypatch.undo()
    forget()


@settings(max_examples=150)
@given(st.lists(st.tuples(values, values, st.sampled_from([1, 16, 17])), min_size=2, max_size=8))
def test_each_call_runs_the_binary_that_triton_would_choose(calls):
    ran, simulated = [], Driver()

    def build(_launch, examples):
        codes = list(launch._codes(examples))
        return simulated.load("kernel", codes, lambda _, passed: ran.append((tritons_own_key(examples), codes, passed)))

    with (
        mock.patch.multiple(driver, library=lambda: simulated, ensure_context=lambda: None),
        mock.patch.object(compiler, "launch_obstacle", lambda _: None),
        mock.patch.object(building, "_functions", {}),
        mock.patch.object(launch.Launch, "_build", build),
    ):
        cached = launch.Launch(KERNEL, (), 4)
        for first, second, rows in calls * 2:
            for arguments in ((first, (16, None), rows), (16, (second, None), rows)):
                cached(1, CPU, arguments)
                key = tritons_own_key(arguments)
                kinds = leaves(tuple(kind for kind, _ in key))
                given = [each for each in zip(kinds, leaves(arguments), strict=True) if each[0] != "constexpr"]
                passed = [value.data_ptr() if torch.is_tensor(value) else value for _, value in given]
                assert ran[-1] == (key, [CODES.get(kind, "Q") for kind, _ in given], passed)


def test_each_device_has_its_own_binary(monkeypatch, nothing_built):
    builds = []
    monkeypatch.setattr(compiler, "launch_obstacle", lambda _: None)
    monkeypatch.setattr(launch.Launch, "_build", lambda *_: builds.append(1) or SimpleNamespace(launch=lambda *_: None))
    for index in (0, 1, 0):
        launch.Launch(KERNEL, (), 4)(1, torch.device("cpu", index), (None, (), 5))
    assert len(builds) == 2


def test_a_launch_writes_the_drivers_configuration(monkeypatch):
    seen = []

    class Watching(Driver):
        def cuLaunchKernelEx(self, config, _function, pointers, extra):
            seen.extend((struct.unpack_from("<7I4xQQI", config), [at % 128 for at in pointers[:5]], extra))

    monkeypatch.setattr(driver, "library", Watching)
    monkeypatch.setattr(driver, "ensure_context", lambda: None)
    driver.Function(1, "kernel", 384, 1000, ["i", driver.TENSOR_MAP, "f", "Q"], 1).launch(2**40, 7, 1, 256, b"", 0.5, 2)
    assert seen == [(7, 1, 1, 384, 1, 1, 1000, 2**40, 0, 0), [56, 0, 0, 8, 16], None]


def test_tensor_maps_of_another_form_are_refused(monkeypatch):
    class Shifting(Driver):
        def cuTensorMapEncodeTiled(self, words, _dtype, _rank, address, *_geometry):
            words[0] = address.value >> 4

    monkeypatch.setattr(driver, "library", Driver)
    driver.check_tensor_maps()
    monkeypatch.setattr(driver, "library", Shifting)
    with pytest.raises(ValueError, match="do not begin with their address"):
        driver.check_tensor_maps()


ENTRY = """.visible .entry kernel(
    .param .align 64 .b8 kernel_param_0[128],
    .param .u32 kernel_param_1,
    .param .u64 .ptr .global .align 1 kernel_param_2,
    .param .u64 .ptr .global .align 1 kernel_param_3
)"""


@pytest.mark.parametrize(
    ("codes", "changes", "message"),
    [
        ([driver.TENSOR_MAP, "q"], {}, r"takes parameters of \[128, 4, 8, 8\]"),
        ([driver.TENSOR_MAP], {}, "takes parameters"),
        ([driver.TENSOR_MAP, "i"], {"global_scratch_size": 128}, "needs scratch"),
        ([driver.TENSOR_MAP, "i"], {"num_ctas": 2}, "launch attributes"),
    ],
)
def test_a_kernel_that_needs_another_launch_is_not_loaded(codes, changes, message):
    facts = dict.fromkeys(compiler._SPECIAL_LAUNCHES, 0) | {"name": "kernel", "num_ctas": 1} | changes
    with pytest.raises(ValueError, match=message):
        compiler.load(SimpleNamespace(metadata=SimpleNamespace(**facts), asm={"ptx": ENTRY}), codes)


def step(device):
    torch.manual_seed(0)
    layer, x = te.LayerNormLinear(256, 128, device=device), torch.randn(48, 256, device=device, requires_grad=True)
    with te.autocast():
        y = layer(x)
    return y, *torch.autograd.grad(y, (x, *layer.parameters()), y.detach())


@pytest.mark.filterwarnings("always::te_norms.SlowPathWarning")
def test_a_kernel_that_cannot_be_loaded_runs_through_triton(kernel_device, monkeypatch, nothing_built):
    with mock.patch.object(building, "_functions", {}):
        expected = step(kernel_device)
    forget_recordings()
    monkeypatch.setattr(compiler, "launch_obstacle", lambda _: None)
    monkeypatch.setattr(compiler, "compile_kernel", mock.Mock(side_effect=AttributeError("no warmup")))
    with pytest.warns(te.SlowPathWarning, match="no warmup") as caught:
        actual, _ = step(kernel_device), step(kernel_device)
    messages = [str(warning.message) for warning in caught if warning.category is te.SlowPathWarning]
    assert len(messages) == len(set(messages)) and any("cast_kernel is launched through" in text for text in messages)
    torch.testing.assert_close(actual, expected)


@pytest.mark.gpu
def test_an_untested_release_is_checked_and_then_used(kernel_device, monkeypatch, nothing_built):
    monkeypatch.setattr(compiler, "IS_TESTED_RELEASE", False)
    monkeypatch.setattr(compiler, "probe_direct_launch", probe := mock.Mock(wraps=compiler.probe_direct_launch))
    step(kernel_device)
    assert probe.call_count == 1 and building._functions and all(building._functions.values())


@pytest.mark.gpu
def test_an_untested_release_that_fails_its_check_falls_back(kernel_device, monkeypatch, nothing_built):
    monkeypatch.setattr(compiler, "IS_TESTED_RELEASE", False)
    monkeypatch.setattr(driver.Function, "launch", lambda *_: None)
    with pytest.warns(te.SlowPathWarning, match="failed its check on Triton .* another result"):
        actual = step(kernel_device)
    assert not building._functions
    monkeypatch.undo()
    compiler.launch_obstacle.cache_clear()
    forget_recordings()
    torch.testing.assert_close(actual, step(kernel_device))


def test_a_compilation_that_another_threads_parser_spoilt_is_repeated():
    collision = SystemError("AST constructor recursion depth mismatch (before=246, after=194)")
    kernel = mock.Mock(spec=["warmup"], **{"warmup.side_effect": [collision, "binary", ValueError("its own fault")]})
    assert compiler.compile_kernel(kernel, (), {}) == "binary"
    with pytest.raises(ValueError, match="its own fault"):
        compiler.compile_kernel(kernel, (), {})
