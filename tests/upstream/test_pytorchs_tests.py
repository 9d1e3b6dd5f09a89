"""PyTorch's own allocator tests, on its allocator and on ours. `make upstream` fetches them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import CHECKOUT, NATIVE, OURS, REAL_GPU, environment

pytestmark = pytest.mark.card

FETCHED = CHECKOUT / "build" / "upstream"
# These assert the private layout of PyTorch's allocator. docs/pytorch.md gives the reasons.
PRIVATE_LAYOUT = {
    "TestCuda.test_graph_memory_stats_and_use_result_after_destroy_graph",
    "TestCudaMallocAsync.test_allocator_settings",
}


def start(conf, folder):
    variables = environment(conf, "card:t4", PYTORCH_NVML_BASED_CUDA_CHECK=1)
    variables["PYTHONPATH"] += os.pathsep + str(FETCHED)
    del variables["CUBLAS_WORKSPACE_CONFIG"]
    report, log = (folder / f"{conf}.{suffix}" for suffix in ("json", "log"))
    command = [sys.executable, Path(__file__).with_name("run.py"), FETCHED, report]
    with log.open("w") as output:
        process = subprocess.Popen(command, env=variables, cwd=folder, stdout=output, stderr=output)
    # Some tests fill the card, so a real one takes one allocator at a time.
    if REAL_GPU:
        process.wait()

    def finish():
        assert process.wait() == 0, log.read_text()[-5000:]
        return json.loads(report.read_text())

    return finish


def test_we_pass_what_pytorchs_allocator_passes(tmp_path):
    assert (FETCHED / "test_cuda.py").exists(), "run `make upstream` where there is a network"
    native, ours = (finish() for finish in [start(conf, tmp_path) for conf in (NATIVE, OURS)])
    assert {each.get("backend", "pageweave") for each in ours.values()} == {"pageweave"}
    expected = [name for name, each in native.items() if each["outcome"] == "passed"]
    missed = [name for name in expected if ours[name]["outcome"] != "passed"]
    print(
        f"\nOf {len(native)} tests PyTorch's allocator passes {len(expected)}; "
        f"of those pageweave passes {len(expected) - len(missed)}."
    )
    assert len(expected) >= 40

    # Simulated kernels compute nothing, which fails many. Ours must not fail at another line.
    elsewhere = [
        name
        for name, each in ours.items()
        if each.get("lines") not in ([], native[name].get("lines"))
    ]
    wrong = sorted({*missed, *elsewhere} - PRIVATE_LAYOUT)
    assert not wrong, "\n".join(f"{name}: {ours[name]['outcome']}" for name in wrong)
