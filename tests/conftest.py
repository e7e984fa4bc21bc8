import gc
import os
from contextlib import suppress
from pathlib import Path

import pytest
import torch

# Triton reads this when a kernel is defined, so it is set before any test module is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_configure():
    # With more ranks than cores, gloo's polling threads would pre-empt the ranks and spin.
    # Every thread and process that a test starts inherits this policy, under which they cannot.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make stays for good, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def real_data():
    """A folder of real videos that is not part of the project."""
    folder = os.environ.get("DSV_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("DSV_TEST_DATA does not name a folder")
    return Path(folder)
