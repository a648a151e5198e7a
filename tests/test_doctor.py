import pytest
import torch

import te_norms as te
from te_norms.cli import main
from te_norms.runtime.device import assume_capabilities, target_capabilities

SUPPORT = {
    "sm_80": ["emulated"] * 5,
    "sm_89": ["native"] * 3 + ["emulated", "folded"],
    "sm_90": ["native"] * 4 + ["folded"],
    "sm_100": ["native"] * 3 + ["emulated", "native"],
    "gfx942": ["native"] * 3 + ["emulated", "folded"],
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
