import math
import signal
from functools import partial
from types import SimpleNamespace

import pytest

import pymc_calib as pmc
from pymc_calib.sampling import chain, checkpoint, collection, executors
from tests.sampling.runs import Hooked, line_model, run


@pytest.fixture(scope="session")
def compiled_line():
    fn = Hooked()
    model = line_model(fn)
    step = pmc.OneAtATimeMetropolis(model=model)
    sample = partial(run, model, step=step)
    return SimpleNamespace(fn=fn, model=model, step=step, sample=sample, unbroken=sample())


@pytest.fixture
def line(compiled_line):
    """A model with a simulator, a way to sample it, and the draws of an unbroken run."""
    yield compiled_line
    compiled_line.fn.hook = None


@pytest.fixture
def every_iteration(monkeypatch):
    """Make each iteration a segment, a task and a save, so that short runs cross many boundaries."""
    monkeypatch.setattr(chain, "SECONDS_PER_SEGMENT", 0.0)
    monkeypatch.setattr(chain, "_SHARE_FOR_CAPTURE", math.inf)
    monkeypatch.setattr(executors, "SECONDS_PER_TASK", 0.0)
    monkeypatch.setattr(checkpoint, "SECONDS_BETWEEN_SAVES", 0.0)
    monkeypatch.setattr(checkpoint, "_SHARE_OF_TIME", math.inf)


@pytest.fixture
def ctrl_c():
    """Let SIGINT interrupt, even if the tests were started in the background, where it is ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def long_grace(monkeypatch):
    """Let the other chains finish after one has failed, however busy the machine is."""
    monkeypatch.setattr(collection, "SECONDS_OF_GRACE", math.inf)
