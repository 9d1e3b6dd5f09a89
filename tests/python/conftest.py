import os
import subprocess

import pytest
import torch

from harness import HERE, REAL_GPU, TORCH

# Tests run side by side, and on small tensors threads only wait for each other.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def extension_file(tmp_path_factory):
    from pageweave import _adapter

    built, target = tmp_path_factory.mktemp("extension") / "extension.so", _adapter.this_torch()
    command = ["c++", "-O1", "-shared", "-fPIC", *_adapter.compile_flags(target), "-o", built]
    libraries = [f"-L{target.folder / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"]
    subprocess.run([*command, HERE / "extension.cpp", *libraries], check=True)
    return built


def pytest_collection_modifyitems(config, items):
    """Leaves out, rather than skips, the tests that are meant for another machine or PyTorch."""

    def belongs(item):
        if any(mark.args > TORCH for mark in item.iter_markers("since")):
            return False
        if item.get_closest_marker("downloads"):
            return "PAGEWEAVE_ALL_MODELS" in os.environ
        if item.get_closest_marker("card_only"):
            return REAL_GPU
        if item.get_closest_marker("two_cards"):
            return not REAL_GPU or torch.cuda.device_count() >= 2
        return not REAL_GPU or item.get_closest_marker("card")

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)
