"""The README's commands, run as written by a shell in a new environment; and the manual's links."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from harness import CHECKOUT, NATIVE, environment
from test_install import run

pytestmark = pytest.mark.once

README = (CHECKOUT / "README.md").read_text()
COMMANDS = "".join(re.findall(r"```sh\n(.*?)```", README, re.S)).splitlines()
SETTINGS = re.findall(r"^\|.*\| `(backend:\S+)` \|$", README, re.M)
TRAIN = """
import torch
model = torch.nn.Linear(1024, 1024).cuda()
model(torch.ones(64, 1024).cuda()).sum().backward()
torch.optim.AdamW(model.parameters()).step()
print("trained on", torch.cuda.get_allocator_backend())
"""
# What each command must print.
SIGNS = {
    "pip install": "Created wheel for pageweave",
    "pageweave simulate": "simulated P40, it fits",
    "report:run.html": "run.html",
    "python train.py": "trained on pageweave",
    "pageweave doctor": "Start-up hook: active",
    "make demo": "finished all 8 steps",
    "make test-all": "test-rest",
    "make test": "test-quick",
}


def test_each_command_runs_as_written(tmp_path):
    home, folder = tmp_path / "envs" / "2.5.1", tmp_path / "pageweave"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "__pycache__")
    shutil.copytree(CHECKOUT, folder, ignore=ignored)
    (folder / "train.py").write_text(TRAIN)
    run(sys.executable, "-m", "venv", "--without-pip", home)
    # PyTorch and pip are borrowed from this environment, whose start-up hook does not come along.
    site = next(home.glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (home / "bin" / "pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
    (home / "bin" / "pip").chmod(0o755)

    plain = {
        name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTHON"))
    }
    plain |= {"PATH": f"{home / 'bin'}:{plain['PATH']}", "ENVS": str(home.parent)}
    # The simulator stands in for the user's GPU.
    driver = {
        name: value
        for name, value in environment(NATIVE).items()
        if name.startswith(("LD_", "SIMGPU"))
    }
    commands = [
        *COMMANDS,
        *(f"PYTORCH_CUDA_ALLOC_CONF={each} python train.py" for each in SETTINGS),
    ]
    assert len(commands) >= 12
    for command in commands:
        variables = plain | (driver if command.startswith("PYTORCH") else {})
        if command.startswith("make demo"):
            # Its set-up is done: the wheel is installed, and has the simulator.
            variables |= {
                "MAKE_FLAGS": "-o build -o install-2.5.1",
                "SIMGPU_DIR": str(site / "pageweave/bench/lib"),
            }
        if command.startswith("make test"):
            # They would run this test again.
            variables |= {"MAKE_FLAGS": "--dry-run"}
        script = f'make() {{ command make $MAKE_FLAGS "$@"; }}\n{command}'
        done = run("bash", "-c", script, cwd=folder, env=variables, stdin=subprocess.DEVNULL)
        sign = next(sign for words, sign in SIGNS.items() if words in command)
        assert sign in done.stdout + done.stderr, command
    assert "<svg" in (folder / "run.html").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_each_link_leads_somewhere_and_each_option_is_in_the_manual():
    for page in [CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            assert not anchor or anchor in anchors(target), (page, file, anchor)
    options = re.findall(r"\{FIELD\((\w+)\)", (CHECKOUT / "allocator/base/options.c").read_text())
    listed = re.findall(r"^\| `(\w+)` \|", (CHECKOUT / "docs/options.md").read_text(), re.M)
    assert sorted(options) == sorted(listed)
