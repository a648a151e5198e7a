import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PRINTS = {
    "functional_ops.py": "gradient of gamma: torch.bfloat16 (256,)",
    "serving.py": "scales: (16, 1)\nrelative error: 0.04",
    "fusible_ops.py": "the loss fell: True",
    "custom_layer.py": "the loss fell tenfold: True",
}


@pytest.mark.parametrize("name", PRINTS)
def test_example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert PRINTS[name] in capsys.readouterr().out
