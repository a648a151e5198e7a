import re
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


def test_the_ops_page_prints_what_it_shows(capsys):
    page = (ROOT / "docs" / "ops.md").read_text(encoding="utf-8")
    code, shown = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", page, re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out == shown


@pytest.mark.parametrize(
    ("page", "module"), [("README.md", "mlp"), ("docs/recipes.md", "model"), ("docs/experts.md", "experts")]
)
def test_a_pages_code_trains(page, module):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL):
        exec(code, names)
    assert names[module].fc1_weight.grad.isfinite().all()
