"""Runs PyTorch's own allocator tests from FOLDER, and writes each outcome to REPORT as JSON.

Each test has a process of its own, since a failure can leave a capture open or the card unusable.
"""

import ast
import contextlib
import functools
import gc
import importlib
import json
import os
import re
import signal
import sys
import tempfile
import unittest
from pathlib import Path

# Imported before the forks, since they are slow and do not start CUDA.
import torch
import torch._dynamo
import torch.testing._internal.common_utils as utilities

SUBJECTS = re.compile(
    "alloc|memory|pinned|pool|graph|oom|cach|record_stream|non_blocking|cudart_register|workspace"
    "|expandable|cycles|TestBlockStateAbsorption",
    re.IGNORECASE,
)
# These classes are about arithmetic.
LEFT_OUT = re.compile("TestCudaOptims|TestCudaAutocast")
# These fill the card, or measure all of it.
ALONE = re.compile("out_of_memory|oom|fraction|memory_used")
# This one has a race of its own: a side stream fills a new tensor without waiting for the stream
# whose kernel last used that memory. The simulator would report it on pageweave alone, since it
# does not know the blocks of PyTorch's allocator.
RACES = {"TestCuda.test_graphsafe_set_get_rng_state"}
# This one compares large copies. If those moved no data, it would pass or fail by what the memory
# happened to hold.
COPIES = {"TestCuda.test_copy_non_blocking"}
SECONDS = 120


def chosen(source):
    for kind in ast.parse(source.read_text()).body:
        if isinstance(kind, ast.ClassDef) and not LEFT_OUT.match(kind.name):
            for method in kind.body:
                if isinstance(method, ast.FunctionDef) and method.name.startswith("test_"):
                    name = f"{kind.name}.{method.name}"
                    if SUBJECTS.search(name.removeprefix("TestCudaMallocAsync")):
                        yield name


def run(name):
    """A test with parameters has become several, whose names go on from its own."""
    # The tests would import the whole OpInfo database for one class, which is defined elsewhere.
    # That is slow, and cannot be done before the forks since it starts CUDA.
    core = importlib.import_module("torch.testing._internal.opinfo.core")
    sys.modules["torch.testing._internal.common_methods_invocations"] = core
    kind_name, method = name.split(".")
    kind = getattr(importlib.import_module("test_cuda"), kind_name)
    methods = [method] if hasattr(kind, method) else [m for m in dir(kind) if m.startswith(method)]
    result = unittest.TestResult()
    unittest.TestSuite(map(kind, methods)).run(result)
    problems = [text for _, text in result.errors + result.failures]
    passed = result.testsRun > len(result.skipped)
    return {
        "outcome": problems[0] if problems else "passed" if passed else "skipped",
        "lines": [re.findall(r'test_cuda.py", line (\d+)', text)[-1:] for text in problems],
        "backend": torch.cuda.get_allocator_backend(),
    }


def in_children(names):
    """Side by side, with a file for each one's report."""
    with contextlib.ExitStack() as files:
        reports = {name: files.enter_context(tempfile.TemporaryFile("w+")) for name in names}
        children = [fork(name, report) for name, report in reports.items()]
        for child, (name, report) in zip(children, reports.items(), strict=True):
            crash = {"outcome": f"ended with status {os.waitpid(child, 0)[1]}"}
            report.seek(0)
            yield name, json.loads(report.read() or json.dumps(crash))


def fork(name, report):
    if child := os.fork():
        return child
    try:
        signal.alarm(SECONDS)
        if name in RACES and "SIMGPU" in os.environ:
            importlib.import_module("simgpu").configure("launches:ignored")
        if name in COPIES and "SIMGPU" in os.environ:
            importlib.import_module("simgpu").configure("data:real")
        print(json.dumps(run(name)), file=report, flush=True)
    except BaseException as error:
        print(json.dumps({"outcome": repr(error)}), file=report, flush=True)
    finally:
        os._exit(0)


def main():
    folder, report = map(Path, sys.argv[1:])
    # The tests are those of 2.6, and later releases have dropped a name that they import.
    vars(utilities).setdefault("NO_MULTIPROCESSING_SPAWN", False)
    # PyTorch would download a script to draw with. The test only looks for a name in the result.
    torch.cuda.memory._segments = functools.partial(
        torch.cuda.memory._segments, format_flamegraph=str
    )
    # The tests collect often, and would walk all that was imported each time.
    gc.freeze()
    names = list(chosen(folder / "test_cuda.py"))
    shared = [name for name in names if not ALONE.search(name)]
    width = min(8, max(1, len(os.sched_getaffinity(0)) // 2))
    batches = [shared[first : first + width] for first in range(0, len(shared), width)]
    batches += [[name] for name in names if ALONE.search(name)]
    report.write_text(json.dumps(dict(each for batch in batches for each in in_children(batch))))


if __name__ == "__main__":
    main()
