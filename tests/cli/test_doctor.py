import pytest
import torch

import te_norms as te
from te_norms.cli import main
from te_norms.gemm.availability import current_capabilities
from te_norms.runtime.device import assume_capabilities, target_capabilities

SUPPORT = {
    "sm_80": ["emulated"] * 5,
    "sm_89": ["native"] * 3 + ["emulated", "folded"],
    "sm_90": ["native"] * 4 + ["folded"],
    "sm_100": ["native"] * 3 + ["emulated", "native"],
    "sm_120": ["native"] * 3 + ["emulated", "native"],
    "gfx90a": ["emulated"] * 5,
    **{target: ["native"] * 3 + ["emulated", "folded"] for target in ("gfx942", "gfx950", "gfx1200", "gfx1201")},
}


@pytest.mark.parametrize("target", SUPPORT)
def test_support_on_each_gpu(target, capsys):
    assert main(["doctor", "--target", target]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[-5:]] == SUPPORT[target]
    with assume_capabilities(target_capabilities(target)):
        answers = te.is_fp8_available(), te.is_fp8_block_scaling_available(), te.is_mxfp8_available()
        available, reason = te.is_fp8_block_scaling_available(return_reason=True)
    assert list(answers) == [support != "emulated" for support in SUPPORT[target][2:]]
    assert available == (target not in reason)


def test_describes_this_machine(capsys):
    assert main(["doctor"]) == 0
    assert torch.__version__ in capsys.readouterr().out


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"te-norms {te.__version__}\n"


@pytest.mark.gpu
def test_shows_the_routes_and_why(capsys, monkeypatch):
    from te_norms.runtime import compiler

    on_hopper = current_capabilities().block_gemm
    main(["doctor"])
    shown = capsys.readouterr().out
    assert "direct, through the CUDA driver" in shown and ("our kernel (checked" in shown) == on_hopper
    monkeypatch.setattr(compiler, "launch_obstacle", lambda _: "of a planted fault")
    main(["doctor"])
    assert capsys.readouterr().out.count("of a planted fault") == 1 + on_hopper
