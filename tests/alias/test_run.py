"""`te-norms run` starts a program as `python` does."""

import json
import sys

import pytest

from te_norms.alias import is_aliased
from te_norms.cli import main

PROGRAM = """
import json, sys, te_norms
import transformer_engine.pytorch as te
main = sys.modules["__main__"]
assert __name__ == "__main__" and vars(main) is globals() and te.Linear is te_norms.Linear
print(json.dumps([sys.argv, sys.path[0], __spec__ and __spec__.name]))
"""


@pytest.fixture
def folder(unaliased, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    return tmp_path.resolve()


@pytest.mark.parametrize("arguments", [[], ["-m", "x", "--help", "--version", "--ver"], ["--", "-1", "--"]])
def test_a_program_gets_its_own_arguments_and_folder(folder, capsys, arguments):
    (folder / "jobs").mkdir()
    for path in (script := folder / "jobs" / "job.py", module := folder / "alias_job.py"):
        path.write_text(PROGRAM)
    assert main(["run", "jobs/job.py", *arguments]) == 0
    assert json.loads(capsys.readouterr().out) == [[str(script), *arguments], str(script.parent), None]
    assert main(["run", "-m", "alias_job", *arguments]) == 0
    assert json.loads(capsys.readouterr().out) == [[str(module), *arguments], str(folder), "alias_job"]


@pytest.mark.parametrize(
    "code, error, message", [("raise SystemExit(7)", SystemExit, "7"), ("import absent_one", ImportError, "absent_one")]
)
def test_a_programs_failure_is_its_own(folder, code, error, message):
    (folder / "failing_job").mkdir()
    (folder / "failing_job" / "__init__.py").write_text(code)
    for arguments in (["failing_job/__init__.py"], ["-m", "failing_job.part"]):
        with pytest.raises(error, match=message):
            main(["run", *arguments])


def test_a_missing_program_is_named(folder, capsys):
    assert main(["run", "absent.py"]) == 2 and not is_aliased()
    assert "there is no script absent.py" in capsys.readouterr().err
    for name in ("absent_one", "absent_one.part", "json.absent", ".json"):
        assert main(["run", "-m", name]) == 2
        assert f"there is no module {name}" in capsys.readouterr().err
