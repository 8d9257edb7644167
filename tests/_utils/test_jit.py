import os
import subprocess
import sys

import numba
import pytest

from truecounts._utils import kernel

KERNEL_SCRIPT = """
from constants import VALUE
from truecounts._utils import kernel

@kernel
def get_value():
    return VALUE

print(get_value())
"""


def test_kernel_compiles_without_writable_cache_directory(monkeypatch):
    def double_value(x):
        return 2 * x

    def raise_permission_error(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "makedirs", raise_permission_error)
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(double_value)
    assert kernel(double_value)(4) == 8


def test_kernel_is_recompiled_when_sibling_module_changes(tmp_path):
    (tmp_path / "script.py").write_text(KERNEL_SCRIPT)
    for value in 1, 22:
        (tmp_path / "constants.py").write_text(f"VALUE = {value}")
        assert int(subprocess.check_output([sys.executable, tmp_path / "script.py"])) == value
