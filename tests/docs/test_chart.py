"""The README's chart, from results in the form that `te-norms bench` saves."""

import runpy
from pathlib import Path

import pytest

from te_norms.cli.bench.plan import Entrant

TIMES = {
    Entrant("torch"): 400.0,
    Entrant("torchao", "current", compiled=True): 300.0,
    Entrant("torchao", "current", True, "FP8 head"): 10.0,
    Entrant("te", "current"): None,
    Entrant("ours", "delayed"): 100.0,
    Entrant("ours", "current"): 200.0,
    Entrant("ours", "current", compiled=True): 20.0,
    Entrant("ours", "current", variant="FP8 head"): 30.0,
}


@pytest.fixture
def draw():
    pytest.importorskip("matplotlib")
    script = Path(__file__).parents[2] / "ci" / "chart.py"
    if not script.exists():
        pytest.skip("the sdist has no ci folder")
    return runpy.run_path(str(script))["draw"]


def _results(label):
    outcomes = {entrant: {"microseconds": time} if time else {"error": "failed"} for entrant, time in TIMES.items()}
    row = {"label": label, "contenders": {each.name: each._asdict() | outcome for each, outcome in outcomes.items()}}
    return {"environment": {"device": "H100", "torch": "2.11", "triton": "3.6"}, "tables": {"jobs": {"rows": [row]}}}


def test_eager_te_norms_stands_beside_the_fastest_peer_that_does_the_same_work(draw):
    (axes,) = draw(_results("llama1b-model")).axes
    assert [bar.get_height() for bar in axes.patches] == [1, 1.5, 3]
    assert [label.get_text() for label in axes.texts] == ["torchao\ncompiled", "1.50x", "3.00x"]
    assert "Triton 3.6" in axes.get_title()


def test_results_with_no_whole_job_are_refused(draw):
    with pytest.raises(ValueError, match="llama1b-model"):
        draw(_results("llama8b-mlp"))
