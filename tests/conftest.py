import pytest
import torch
from helpers import quick
from hypothesis import settings

import hfmarl

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# The tensors here are tiny, and torch's threads would only wait for each other.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """The default private run, cut to a quarter of its rounds. Read only."""
    overrides = {"train.rounds": 100, "simulation.evaluation_steps": 160_000}
    return hfmarl.simulate("wireless", overrides, out=tmp_path_factory.mktemp("trained") / "run")


@pytest.fixture(scope="session")
def quick_run(tmp_path_factory):
    """A finished run too short to learn anything. Read only."""
    return hfmarl.simulate("wireless", quick(), out=tmp_path_factory.mktemp("quick") / "run")
