"""The probes of `make test-gpu`, as far as the simulator can answer them."""

import json

from harness import CHECKOUT, NATIVE, python

PROBE = CHECKOUT / "tests" / "gpu" / "probe.py"


def test_the_simulator_refuses_what_the_driver_is_documented_to_refuse(tmp_path):
    names = [
        "odd_mappings",
        "odd_pins",
        "without_a_context",
        "after_a_fork",
        "mapping_costs",
        "a_full_card",
    ]
    python(PROBE, "--report", tmp_path / "report.json", "--only", *names, conf=NATIVE)
    report = json.loads((tmp_path / "report.json").read_text())
    accepted = {question for question, code in report["odd_mappings"].items() if not code}
    assert accepted == {
        "map a handle twice",
        "unmap two mappings at once",
        "release a mapped handle",
    }
    assert report["a_full_card"]["first to fail"] == "cuMemCreate gave 2"


def test_the_coherence_probe_fails_when_its_kernels_do_nothing():
    done = python(PROBE, "--only", "alias_coherence", conf=NATIVE, check=False)
    assert "the kernels did not run" in done.stderr
