import collections
import fcntl
import os
import re
import subprocess

import pytest
import torch

from harness import HERE, REAL_GPU, TORCH

QUICK = HERE / "quick.txt"

# Tests run side by side, and on small tensors threads only wait for each other.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def extension_file(tmp_path_factory):
    from pageweave import _adapter

    # Each of xdist's workers has a folder in that of the run. One compiles for all of them.
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    built, target = folder / "extension.so", _adapter.this_torch()
    command = ["c++", "-O1", "-shared", "-fPIC", *_adapter.compile_flags(target), "-o", built]
    libraries = [f"-L{target.folder / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10"]
    with built.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            subprocess.run([*command, HERE / "extension.cpp", *libraries], check=True)
    return built


def pytest_addoption(parser):
    parser.addoption(
        "--part",
        choices=["quick", "rest"],
        help="run only the tests that quick.txt lists, or only the others",
    )


def listed_as_quick(config, items):
    names = {item: item.nodeid.removeprefix("tests/python/") for item in items}
    listed = set()
    for number, entry in enumerate(QUICK.read_text().splitlines(), 1):
        if not entry or entry.startswith("#"):
            continue
        pattern = re.compile(re.escape(entry).replace(r"\*", ".*") + r"($|::|\[)")
        found = {item for item, name in names.items() if pattern.match(name)}
        listed |= found
        if not found:
            # As a report, since an exception in one of xdist's workers is shown as a crash.
            place, problem = f"{QUICK.name}:{number}", f"{entry} matches no test that runs here"
            report = pytest.CollectReport(place, "failed", f"{place}: {problem}", [])
            config.hook.pytest_collectreport(report=report)
    return listed


def belongs_here(item):
    if any(mark.args > TORCH for mark in item.iter_markers("since")):
        return False
    if item.get_closest_marker("downloads"):
        return "PAGEWEAVE_ALL_MODELS" in os.environ
    if item.get_closest_marker("card_only"):
        return REAL_GPU
    if item.get_closest_marker("two_cards"):
        return not REAL_GPU or torch.cuda.device_count() >= 2
    return not REAL_GPU or item.get_closest_marker("card")


# First, so that no entry of the list has lost its tests to -k or -m.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leaves out, rather than skips, the tests that are for another machine, PyTorch or part."""
    kept = set(filter(belongs_here, items))
    if part := config.getoption("part"):
        quick = listed_as_quick(config, kept)
        kept = quick if part == "quick" else kept - quick
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
    if "PYTEST_XDIST_WORKER" in os.environ:
        # Files with few tests run whole jobs. Left to the end, one keeps the other workers idle.
        counts = collections.Counter(item.path for item in items)
        items.sort(key=lambda item: (counts[item.path], item.path))
