"""Runs a wheel's probes and one paged job on each release of PyTorch, on the simulated GPU.

Each release gets an environment with pip's CUDA build, which is deleted afterwards. A release that
has passed with the same wheel is not run again.
"""

import argparse
import hashlib
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prebuild import RELEASES

HERE = Path(__file__).resolve().parent
JOB = HERE.parent / "tests" / "paged_job.py"
LIMIT = 40 << 20
PAGED = f"backend:pageweave,offload:all,device_limit:{LIMIT},poison:on"
GOOD_STATUSES = ("ok", "not needed", "not installed")
CHECKS = ("install", "probes", "launches", "numerics")
# So that a hang costs one release and not the run. It leaves time for a slow download.
SECONDS = 1800


class CheckError(Exception):
    pass


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckError(problem)


def fingerprint(wheel: Path) -> str:
    """Of the wheel's contents, whose dates change at each build, and of the checks themselves."""
    digest = hashlib.sha256(JOB.read_bytes() + Path(__file__).read_bytes())
    with zipfile.ZipFile(wheel) as archive:
        for name in sorted(archive.namelist()):
            # That library is empty but for an identifier of its build, and RECORD has its hash.
            if not name.endswith(("/libnvidia-ml.so.1", "/RECORD")):
                digest.update(name.encode() + archive.read(name))
    return digest.hexdigest()


class Trial:
    """One release. `scratch` holds what neighbouring releases share: downloads and adapters."""

    def __init__(self, release: str, wheel: Path, tools: Path, scratch: Path, log: Path) -> None:
        self.release, self.wheel, self.tools = release, wheel, tools
        self.scratch, self.log = scratch, log
        self.home = scratch / "environment"
        self.python = self.home / "bin" / "python"

    def run(self, *words: object, env: dict[str, str]) -> subprocess.CompletedProcess[str]:
        command = [str(word) for word in words]
        with self.log.open("a") as log:
            print("$", shlex.join(command), file=log, flush=True)
            done = subprocess.run(
                command, env=env, cwd=self.scratch, capture_output=True, text=True, timeout=SECONDS
            )
            print(done.stdout, done.stderr, sep="", file=log)
        last_line = done.stderr.strip().rpartition("\n")[2].strip()
        require(done.returncode == 0, f"exit status {done.returncode}: {last_line}")
        return done

    def uv(self, *arguments: object) -> str:
        # Beside the environment, so that its files are links and take no room twice.
        variables = os.environ | {"UV_CACHE_DIR": str(self.scratch / "downloads")}
        return self.run(HERE / "uv.sh", self.tools, *arguments, env=variables).stdout

    def install(self) -> str:
        self.uv("venv", "--clear", self.home)
        pins, wanted = self.scratch / "pins.txt", self.scratch / "wanted.txt"
        before = set(pins.read_text().split()) if pins.exists() else set()
        # Triton imports these two, and its older releases do not say so.
        wanted.write_text(f"torch=={self.release}\nsetuptools\nnumpy\n")
        python = f"--python={self.python}"
        pins.write_text(self.uv("pip", "compile", python, "--no-header", "--no-annotate", wanted))
        # Only what this release shares with the last is kept, so the disk holds one stack at most.
        if unused := before - set(pins.read_text().split()):
            self.uv("cache", "clean", *sorted(pin.partition("==")[0] for pin in unused))
        self.uv("pip", "install", python, "--no-deps", "-r", pins, self.wheel)
        return "ok"

    def simulate(self, setting: str, *arguments: object) -> Any:
        """Returns the JSON that a script printed. simgpu ends with an error after a hazard."""
        package = next(self.home.glob("lib/*/site-packages/pageweave"))
        variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.scratch),
            "PYTHONPATH": str(package / "bench"),
            "PYTORCH_CUDA_ALLOC_CONF": setting,
            # cuBLAS's usual workspaces would take most of the limit.
            "CUBLAS_WORKSPACE_CONFIG": ":16:8",
            "OMP_NUM_THREADS": "1",
            # A wheel that carries adapters must serve with those alone.
            "CXX": "false" if (package / "prebuilt").exists() else os.environ.get("CXX", ""),
        }
        done = self.run(self.python, "-m", "simgpu", "--set=card:a100", *arguments, env=variables)
        if JOB in arguments:
            for line in done.stderr.splitlines():
                require(not line.startswith("pageweave:") or "compiling" in line, line)
        return json.loads(done.stdout)

    def probes(self) -> str:
        doctor = (self.home / "bin" / "pageweave", "doctor", "--json")
        rows = self.simulate("backend:pageweave", *doctor).get("patches", [])
        failed = [
            f"{row['target']}, for {row['feature']}: {row.get('reason', row['status'])}"
            for row in rows
            if row["status"] not in GOOD_STATUSES
        ]
        require(not failed, "; ".join(failed))
        counts = Counter(row["status"] for row in rows)
        require(counts["ok"], "doctor probed no patch")
        return ", ".join(f"{counts[status]} {status}" for status in GOOD_STATUSES if counts[status])

    def paged(self, *options: str) -> Any:
        found = self.simulate(PAGED, *options, JOB)
        require(found["backend"] == "pageweave", f"the allocator was {found['backend']}")
        require(found["bytes_to_host"] and found["bytes_to_device"], "nothing moved")
        return found

    def launches(self) -> str:
        found = self.paged()
        require(found["launches_checked"], "no launch was checked")
        return f"{found['launches_checked']} checked, {found['bytes_to_device'] >> 20} MiB fetched"

    def numerics(self) -> str:
        expected = self.simulate("backend:native", "--numerics", JOB)
        require(expected["peak"] > 2 * LIMIT, "the job is too small for the limit to matter")
        require(all(map(math.isfinite, expected["losses"])), "the job computes no numbers")
        found = self.paged("--numerics")
        for name in ("losses", "weights"):
            require(found[name] == expected[name], f"the {name} differ from those with room")
        return "equal"

    def check(self) -> dict[str, Any]:
        self.log.unlink(missing_ok=True)
        cells, problems = dict.fromkeys(CHECKS, "not run"), []
        for name in CHECKS:
            step: Callable[[], str] = getattr(self, name)
            try:
                cells[name] = step()
            except (CheckError, subprocess.TimeoutExpired, json.JSONDecodeError) as error:
                cells[name] = "FAILED"
                problems.append(f"{name}: {error}")
                if name == "install":
                    break
        shutil.rmtree(self.home, ignore_errors=True)
        return {"cells": cells, "problems": problems}


def print_table(results: dict[str, Any]) -> None:
    rows = [["PyTorch", *CHECKS]]
    rows += [[release, *result["cells"].values()] for release, result in results.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environments", type=Path, help="the folder with the tools' environment")
    parser.add_argument("wheel", type=Path)
    parser.add_argument("results", type=Path, help="the folder for each release's result and log")
    parser.add_argument("releases", nargs="*", default=RELEASES)
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    wheel, identity = options.wheel.resolve(), fingerprint(options.wheel)
    tools, scratch = (options.environments.resolve() / name for name in ("tools", "releases"))

    # The name is fixed, so that what a killed run has left is deleted by the next.
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    results = {}
    try:
        for release in options.releases:
            file, log = (options.results / f"{release}.{kind}" for kind in ("json", "log"))
            result = json.loads(file.read_text()) if file.exists() else {}
            if result.get("wheel") == identity and not result["problems"]:
                outcome = "passed earlier, with the same wheel"
            else:
                result = Trial(release, wheel, tools, scratch, log).check() | {"wheel": identity}
                # Whole or not at all, since the run may be interrupted.
                file.with_suffix(".new").write_text(json.dumps(result, indent=2))
                file.with_suffix(".new").replace(file)
                problems = "; ".join(result["problems"])
                outcome = f"FAILED ({problems}); see {log}" if problems else "passed"
            results[release] = result
            print(f"PyTorch {release}: {outcome}", flush=True)
    finally:
        shutil.rmtree(scratch)
    print_table(results)
    return any(result["problems"] for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
