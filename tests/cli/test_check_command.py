"""`te-norms check`."""

import shlex

import pytest

from te_norms.cli import main
from te_norms.quantization import reference
from te_norms.testing import runner


def test_it_counts_the_examples(capsys):
    assert main(["check", "--only", "quantizer_obeys_laws-0", "--examples", "2"]) == 0
    summaries = [line for line in capsys.readouterr().out.splitlines() if "cases passed" in line]
    assert summaries and all("1 of 1 cases passed with 2 examples, 0 failed" in line for line in summaries)


@pytest.mark.filterwarnings("error::hypothesis.errors.HypothesisDeprecationWarning")
def test_no_property_uses_hypothesis_in_a_deprecated_way():
    assert main(["check", "--backend", "torch", "--only=-0", "--examples", "1"]) == 0


def test_a_failure_prints_a_small_example_and_how_to_repeat_it(capsys, monkeypatch):
    to_fp8 = reference.to_fp8
    monkeypatch.setattr(reference, "to_fp8", lambda x, scale, dtype: to_fp8(x, scale * 0.5, dtype))
    monkeypatch.setattr(runner, "MAX_SHRINKING_SECONDS", 1)
    assert main(["check", "--backend", "torch", "--only", "quantizer_equals", "--seed", "7"]) == 1
    output = capsys.readouterr().out
    assert all(words in output for words in ("FAILED quantizer_equals", "codes differ", "Sample(shape=", "1 failed"))
    again = shlex.split(output.partition("To run it again: te-norms")[2].splitlines()[0])
    assert main(again) == 1
    monkeypatch.undo()
    assert main(again) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--examples", "0"], "at least 1"),
        (["--only", "nothing"], "norm_matches_float64"),
        (["--device", "gpu"], "cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "there is no cuda:99"),
    ],
)
def test_bad_arguments(capsys, arguments, words):
    assert main(["check", *arguments]) == 2
    assert words in capsys.readouterr().err
