"""Checks that a wheel installs `te_norms` and no other name, with every file of the checkout's package."""

import os
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def package_files() -> set[str]:
    return {
        Path(folder, name).relative_to(ROOT).as_posix()
        for folder, _, names in os.walk(ROOT / "te_norms", followlinks=True)
        for name in names
        if not name.endswith(".pyc") and not name.startswith(".")
    }


def main(wheel: str) -> None:
    with zipfile.ZipFile(wheel) as archive:
        installed = {name for name in archive.namelist() if not name.startswith("te_norms-")}
    expected = package_files()
    if installed != expected:
        sys.exit(f"{wheel} lacks {sorted(expected - installed)} and should not have {sorted(installed - expected)}")
    print(f"{Path(wheel).name} installs the {len(installed)} files of te_norms, and nothing else")


if __name__ == "__main__":
    main(sys.argv[1])
