import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import truecounts as tc
from truecounts._io import archive


@pytest.fixture
def empty_registry(monkeypatch):
    monkeypatch.setattr(archive, "_KINDS_BY_NAME", {})
    monkeypatch.setattr(archive, "_KINDS_BY_CLASS", {})


@dataclass
class Interval:
    lower_bound: float
    upper_bound: float = 1.0


@pytest.mark.usefixtures("empty_registry")
def test_stored_names_are_independent_of_class_and_field_names():
    field_names = {"low": "lower_bound", "high": "upper_bound"}
    archive.register_kind("Span", keys=["high", "low"], field_names=field_names)(Interval)
    record = archive.encode(Interval(0.25, 0.5))
    assert record == {"json": '{"Span": {"high": 0.5, "low": 0.25}}'}
    assert archive.decode(record) == Interval(0.25, 0.5)
    assert archive.decode({"json": '{"Span": {"low": 0.25}}'}) == Interval(0.25, 1.0)


@pytest.mark.usefixtures("empty_registry")
def test_registration_requires_a_key_for_every_field():
    with pytest.raises(TypeError, match="upper_bound"):
        archive.register_kind("Span", keys=["lower_bound"])(Interval)


def test_unregistered_kind_raises():
    with pytest.raises(ValueError, match="stored kind 'Unknown'"):
        archive.decode({"json": '{"Unknown": {}}'})


def test_simulation_record_decodes_without_importing_sim(tmp_path):
    estimate = tc.sim.estimate(tc.sim.groups(100, 200, rng=0), groupby="group")
    noise = [tc.sim.Ambient(), tc.sim.Doublets(), tc.sim.Dropout(), tc.sim.Sequencing()]
    conditions = [tc.sim.Condition(n_genes=5)]
    adata = tc.sim.trajectory(20, params=estimate, noise=noise, conditions=conditions, n_samples=2, rng=0)
    np.savez(tmp_path / "arguments.npz", **adata.uns["simulation"]["params"])
    script = (
        "import sys, numpy, truecounts._simulation.ground_truth\n"
        "from truecounts._io.archive import decode\n"
        "assert type(decode(numpy.load(sys.argv[1]))['params']).__name__ == 'Estimate'\n"
        "assert 'truecounts.sim' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "arguments.npz"], check=True)
