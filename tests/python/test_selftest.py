"""`pageweave selftest` as a command: its verdict, its report, its processes and its notebook."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import CHECKOUT, NATIVE, environment, python
from pageweave.selftest import checks
from selftest_support import ForkedMachine, by_name, run_alone, selftest


# Older stacks cannot interpret Triton beside numpy 2.
@pytest.mark.since(2, 11)
def test_every_check_passes_on_a_sound_gpu():
    # The user's own setting must not reach the checks.
    done, found, results = selftest(card="card:h100", conf="backend:pageweave,device_limit:8M")
    statuses = {name: check["status"] for name, check in results.items()}
    assert statuses == dict.fromkeys(checks.NAMES, "passed"), done.stderr
    assert found["simulated"] is True
    assert "/" not in done.stdout.replace("GB/s", "")
    assert re.findall(r"^\[ ?\d+/\d+\] (\w+)", done.stderr, re.M) == checks.NAMES
    assert "The GPU was simulated" in done.stderr
    assert done.stderr.splitlines()[-1].startswith("Verdict: PASSED on Simulated H100")

    figures = {
        (name, figure["name"]): figure for name in results for figure in results[name]["figures"]
    }
    assert {figure["source"] for figure in figures.values()} == {"simulator", "cost model"}
    assert figures["pinned_copies", "copy to pinned memory"]["value"] == pytest.approx(55, rel=0.1)
    for name in ("checkpoints", "activations", "auto", "all", "triton", "compile"):
        assert figures[name, "moved back to the GPU"]["value"] >= 1
    for name in ("pageweave", "PyTorch's allocator", "expandable segments"):
        assert figures["step_times", f"a step on {name}"]["value"] > 0


@pytest.mark.once
def test_the_text_ends_with_the_cause_the_option_and_the_verdict():
    command = ("-m", "pageweave", "selftest", "--only", "aliases")
    done = python(*command, conf=NATIVE, card="alias:incoherent", check=False)
    assert done.returncode == 1
    assert "aliases: a write to one address was not seen at the other." in done.stdout
    assert done.stdout.splitlines()[-1].startswith("Verdict: FAILED")
    advised = re.search(r"PYTORCH_CUDA_ALLOC_CONF=(\S+)", done.stdout)[1]
    assert advised == "backend:pageweave,stitch:off"
    again = python(*command, conf=advised, card="alias:incoherent")
    assert "Verdict: PASSED on Simulated Tesla M40 24GB with stitch:off" in again.stdout


@pytest.mark.once
def test_nothing_that_was_typed_is_passed_over():
    _, found, results = selftest("--only", "events", "--only", "gpu", card="events:early")
    assert (found["verdict"], results["events"]["status"]) == ("failed", "failed")
    done = python("-m", "pageweave", "selftest", conf="backend:pageweave,stich:off", check=False)
    assert done.returncode == 2
    assert "the setting is wrong" in done.stderr


@pytest.mark.once
def test_a_real_gpus_figures_stand_beside_the_cost_models(tmp_path):
    """A simulated GPU that the self-test takes for a real one, so its times are the host's."""
    tested = ForkedMachine(tmp_path, "data:real")
    tested.simulated, tested.gpu["name"] = False, "NVIDIA A100-SXM4-40GB"
    results = run_alone(tested, "pinned_copies", "mapping")
    for check, name, modelled in [
        ("pinned_copies", "copy to pinned memory", 24),
        ("mapping", "create a page of 8 MiB", 71),
    ]:
        measured, model = (each for each in results[check]["figures"] if each["name"] == name)
        assert (measured["source"], measured["gpu"]) == ("gpu", "NVIDIA A100-SXM4-40GB")
        assert (model["source"], model["gpu"]) == ("cost model", "A100")
        assert model["value"] == pytest.approx(modelled, rel=0.05)


def with_torch(folder, source, **variables):
    """Runs the check of PyTorch on a package of that name with this source."""
    (folder / "torch").mkdir(parents=True)
    (folder / "torch" / "__init__.py").write_text(source)
    return selftest("--only", "torch", PYTHONPATH=folder, **variables)


@pytest.mark.once
def test_a_torch_for_the_cpu_is_named(tmp_path):
    _, _, results = with_torch(tmp_path, "class version: cuda = None")
    assert results["torch"]["status"] == "failed"
    assert "built for the CPU only" in results["torch"]["detail"]


@pytest.mark.once
@pytest.mark.parametrize("ending", ["raise Ada(text)", "print(text, flush=True); os.abort()"])
def test_the_report_holds_no_user_host_or_path(ending, tmp_path):
    home = tmp_path / "lovelace"
    source = f"""
import os, socket
Ada = type("lovelace", (OSError,), {{"__module__": "lovelace"}})
text = f"Permission denied: {{__file__}} for lovelace on {{socket.gethostname()}}"
{ending}
"""
    done, _, results = with_torch(home, source, HOME=home, USER="lovelace")
    assert "Permission denied" in results["torch"]["detail"]
    # The user still sees it all.
    assert f"{home}/torch/__init__.py for lovelace on {socket.gethostname()}" in done.stderr
    assert not re.search(rf"lovelace|/|on {re.escape(socket.gethostname())}", done.stdout)


@pytest.mark.once
def test_a_machine_with_no_driver_is_told_so(tmp_path):
    (tmp_path / "libcuda.so.1").touch()
    command = [sys.executable, "-m", "pageweave", "selftest", "--json", "--only", "mapping"]
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    found = json.loads(done.stdout)
    assert (done.returncode, found["simulated"], found["gpu"]) == (1, False, None)
    assert "no NVIDIA driver" in by_name(found)["gpu"]["detail"]
    assert by_name(found)["mapping"]["status"] == "not run"


def command_line_of(process):
    try:
        return Path(f"/proc/{process}/cmdline").read_text()
    except OSError:
        return ""


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.mark.once
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_command(ending, tmp_path):
    command = [sys.executable, "-m", "pageweave", "selftest", "--json", "--only", "mapping"]
    variables = environment(NATIVE, "hang:cuMemMap", TMPDIR=tmp_path)
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as parent:

        def workers():
            lines = {each: command_line_of(each) for each in os.listdir("/proc") if each.isdigit()}
            return [
                each
                for each, line in lines.items()
                if ':mapping"' in line and f"{tmp_path}" in line
            ]

        wait_until(workers)
        parent.send_signal(ending)
        output = parent.stdout.read()
    wait_until(lambda: not workers())
    if ending == signal.SIGTERM:
        assert (parent.returncode, json.loads(output)["verdict"]) == (130, "incomplete")
        assert not list(tmp_path.iterdir())


@pytest.mark.since(2, 11)
@pytest.mark.parametrize(("card", "older_torch"), [("p100", True), ("t4", False)])
def test_the_notebook_runs_and_replaces_torch_only_for_a_pascal(card, older_torch, tmp_path):
    """pip only records its arguments. Launches fail, which also keeps the self-test short."""
    cells = json.loads((CHECKOUT / "examples" / "selftest.ipynb").read_text())["cells"]
    lines = [line for cell in cells if cell["cell_type"] == "code" for line in cell["source"]]
    assert all(line.startswith("!") for line in lines)
    script = [
        'pip() { echo "$@" >> pip.log; }',
        f'pageweave() {{ "{sys.executable}" -m pageweave "$@"; }}',
        *(line[1:] for line in lines),
    ]
    variables = environment(NATIVE, f"card:{card},fail:cuLaunchKernel/209")
    subprocess.run(["bash", "-c", "\n".join(script)], env=variables, cwd=tmp_path)
    installed = (tmp_path / "pip.log").read_text().splitlines()
    assert installed == ["install pageweave.zip", *["install torch==2.5.1"] * older_torch]
    torch = by_name(json.loads((tmp_path / "selftest.json").read_text()))["torch"]
    assert torch["status"] == "failed"
    assert ("no kernels for this GPU" in torch["detail"]) == older_torch
