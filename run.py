"""Run the quickstart or the tests from a fresh clone, setting up `.venv` first if need be.

python run.py quickstart [cells.h5ad]
python run.py test [pytest's options]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(extras: str) -> None:
    """Install the package, unless that was done for these requirements already."""
    requirements, stamp = (ROOT / "pyproject.toml").read_bytes(), ENVIRONMENT / f"installed{extras}"
    if PYTHON.exists() and stamp.exists() and stamp.read_bytes() == requirements:
        return
    print(f"Installing truecounts into {ENVIRONMENT}. This takes a minute or two, once.", flush=True)
    # An environment that works is kept: it may be the one that is running, or hold the user's own packages.
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, clear=True, symlinks=os.name != "nt")
    subprocess.run([PYTHON, "-m", "ensurepip"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "--editable", f".{extras}"], cwd=ROOT, check=True)
    stamp.write_bytes(requirements)


if __name__ == "__main__":
    task, *arguments = sys.argv[1:] or [""]
    if task == "quickstart":
        install("")
        sys.exit(subprocess.call([PYTHON, ROOT / "tutorials" / "quickstart.py", *arguments]))
    if task == "test":
        install("[test]")
        sys.exit(
            subprocess.call([PYTHON, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses=4", *arguments], cwd=ROOT)
        )
    sys.exit(__doc__)
