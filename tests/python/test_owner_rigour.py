"""The owner's own sources under ASan and UBSan, and with faults planted in them.

One build serves both, since PyTorch's headers take so long: a variable chooses the fault.
"""

import gc
import importlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import pageweave
from harness import NATIVE, call, run_cases
from pageweave import _adapter

pytestmark = pytest.mark.once

# The fault, its file, the right expression, the wrong one, and the case that must catch it.
FAULTS = {
    "a storage in use counts as idle": (
        "residency/saved.cpp",
        "references == 1 + references_from_idle_python_object(*storage_)",
        "true",
        "two_streams_save_one_tensor",
    ),
    "a switch of streams goes unseen": (
        "residency/streams.cpp",
        "from != to",
        "false",
        "a_stream_still_writes_what_was_saved",
    ),
    "an external stream is not waited for": (
        "residency/streams.cpp",
        "permanent ? stream.stream() : PAGEWEAVE_UNKNOWN_STREAM",
        "permanent ? stream.stream() : nullptr",
        "an_external_stream_reads_what_it_knows_autograd_keeps",
    ),
    "an external stream counts as permanent": (
        "translate.h",
        "stream.id() % 2",
        "true",
        "a_stream_is_destroyed_before_the_graph",
    ),
    "an operator on an external stream is not waited for": (
        "residency/holds.cpp",
        "!hold.announcements",
        "true",
        "external_streams_are_waited_for_and_wait",
    ),
    "a pointer that is taken in a launch counts as a read": (
        "residency/holds.cpp",
        "held && held->use == Use::READ_RAW",
        "true",
        "a_launch_holds_its_tensors_and_writes_back_only_what_it_may_change",
    ),
    "a pointer that is taken outside any frame does not escape": (
        "residency/holds.cpp",
        "is_mutable || !paged->has_known_taker()",
        "false",
        "addresses_from_before_the_first_shortage_stay_valid",
    ),
    "a const pointer goes unseen": (
        "residency/holds.cpp",
        "site != CallSite::BOOKKEEPING",
        "false",
        "addresses_from_before_the_first_shortage_stay_valid",
    ),
}
MODULES = ["test_owner", "test_paging", "test_addresses"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("owner")
    sources = shutil.copytree(_adapter._SOURCES, folder / "sources")
    for number, (name, right, wrong, _) in enumerate(FAULTS.values(), 1):
        text = (sources / name).read_text()
        assert text.count(right) == 1, f"{name} has changed: plant the fault anew"
        choice = f'(atoi(getenv("FAULT")) == {number} ? {wrong} : {right})'
        (sources / name).write_text(text.replace(right, choice))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_adapter, "_SOURCES", sources)
        flags = _adapter.compile_flags(_adapter.this_torch())
        flags += ["-O0", "-fsanitize=address,undefined", "-fno-sanitize=vptr"]
        patch.setattr(_adapter, "compile_flags", lambda _: [*flags, "-fno-sanitize-recover=all"])
        _adapter.build(_adapter.this_torch(), "offload", folder / "offload.so")
    return folder / "offload.so"


def run_with(owner, names):
    obtain = _adapter.obtain
    _adapter.obtain = lambda target, unit: owner if unit == "offload" else obtain(target, unit)
    # The numerics would import it at their first operator, which is too late to freeze it.
    import torch._dynamo  # noqa: F401

    import simgpu
    from paging import LIMIT

    module = next(
        each for each in map(importlib.import_module, MODULES) if names[0] in each.cases.functions
    )
    # Or the collection after each case would walk all that was imported.
    gc.freeze()
    paging = {"offload": "all", "device_limit": LIMIT, "pinned_limit": "32M"}
    pageweave.install(**(module.AUTO if module.__name__ == "test_owner" else paging))
    functions = module.cases.functions
    assert str(owner) in Path("/proc/self/maps").read_text()
    with simgpu.numerics_if(True):
        outcomes = run_cases([functions[name] for name in names])
    assert not simgpu.hazard(), simgpu.hazard()
    assert not any(outcomes.values()), outcomes


def run_sanitized(owner, extension_file, fault, names):
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    call(
        run_with,
        owner,
        names,
        conf=NATIVE,
        card="card:t4,data:real",
        EXTENSION=extension_file,
        FAULT=fault,
        LD_PRELOAD=os.pathsep.join(runtimes),
        ASAN_OPTIONS="detect_leaks=0:verify_asan_link_order=0:alloc_dealloc_mismatch=0",
    )


@pytest.mark.parametrize("module", MODULES)
def test_the_sanitizers_find_nothing(built, extension_file, module):
    run_sanitized(built, extension_file, 0, importlib.import_module(module).cases.names())


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(built, extension_file, fault):
    with pytest.raises(AssertionError, match=r"simgpu: hazard|outcomes"):
        run_sanitized(built, extension_file, list(FAULTS).index(fault) + 1, [FAULTS[fault][-1]])
