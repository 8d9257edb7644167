import sys

import pytest

from truecounts._utils import import_dask_array, memory, require_memory


def test_memory_error_names_size_and_advice():
    with pytest.raises(MemoryError, match=r"The layer needs about 1,000,000.0 GB.*Pass fewer genes"):
        require_memory(1e15, "The layer", "Pass fewer genes.")


@pytest.mark.parametrize("controller", ["", "memory"], ids=["cgroups v2", "cgroups v1"])
def test_limit_of_parent_cgroup_applies(monkeypatch, tmp_path, controller):
    names = memory._NAMES_BY_CONTROLLER[controller]
    job_directory = tmp_path / controller / "job"
    (job_directory / "step").mkdir(parents=True)
    (job_directory / names.limit_file).write_text("3000000000")
    (job_directory / names.usage_file).write_text("2500000000")
    (job_directory / "memory.stat").write_text(f"anon 1\n{names.reclaimable_key} 500000000")
    (job_directory / "step" / names.limit_file).write_text("max")
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n0:{controller}:/job/step")
    monkeypatch.setattr(memory, "_PROCESS_CGROUPS_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    with pytest.raises(MemoryError, match=r"but 1.0 GB are free"):
        require_memory(1.1e9, "The layer", "")


def test_missing_dask_error_gives_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "dask.array", None)
    with pytest.raises(ImportError, match="pip install"):
        import_dask_array()
