"""What was written for, or by, the first release (660ee93) still works.

tests/released holds a script for that release, a trace that it wrote, and the fields of its JSON.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness import CHECKOUT, NATIVE, notices, python

pytestmark = pytest.mark.once

RELEASED = CHECKOUT / "tests" / "released"


def fields(value, path=""):
    if isinstance(value, dict):
        return {path}.union(
            *(fields(each, f"{path}.{key}".lstrip(".")) for key, each in value.items())
        )
    if isinstance(value, list):
        return {path}.union(*(fields(each, path) for each in value))
    return {path}


def with_released_fields(name, done):
    answer = json.loads(done.stdout)
    promised = json.loads((RELEASED / "fields.json").read_text())[name].split()
    assert set(promised) - fields(answer) == set()
    return answer


def test_a_script_with_every_option_and_function_runs(tmp_path):
    done = python(RELEASED / "script.py", tmp_path / "trace.csv", conf=NATIVE)
    stats = with_released_fields("stats", done)
    assert not notices(done)
    assert stats["devices"]["0"]["page_size"] == 4 << 20
    assert (stats["host"]["pinned_limit"], stats["offload"]["host_limit"]) == (3 << 29, 2 << 30)
    assert stats["offload"]["bytes_to_host"] >= 12 << 20
    assert (tmp_path / "trace.csv").read_text().startswith("# pageweave trace")


def command(*arguments):
    """As a user runs it, with no simulated GPU around it."""
    done = subprocess.run(
        [sys.executable, "-m", "pageweave", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def test_a_trace_opens_whole_in_the_benchmark(tmp_path):
    options = ["--allocator", "pageweave", "--card", "m40", "--json", "--html", tmp_path / "r.html"]
    done = command("bench", "--trace", RELEASED / "trace.csv", *options)
    answer = with_released_fields("bench", done)
    [work] = answer["work"]
    assert (answer["format"], work["peak_live"], work["peak_blocks"]) == (1, 29360136, 9)
    assert len(work["allocators"]["pageweave"]["live_samples"]) == 52


def test_the_other_commands_take_their_flags():
    assert Path(command("path").stdout.strip()).is_file()
    assert command("--version").stdout.startswith("pageweave ")
    doctor = python("-m", "pageweave", "doctor", "--json", "--card", "h100", check=False)
    with_released_fields("doctor", doctor)
    flags = [
        "--card",
        "p40",
        "--cards",
        "2",
        "--memory",
        "8G",
        "--wsl",
        "--pinned",
        "2G",
        "--steps",
        "3",
        "--json",
        "--",
    ]
    job = [sys.executable, "-c", "import torch; torch.ones(2**20, device='cuda')"]
    with_released_fields("simulate", command("simulate", *flags, *job))
