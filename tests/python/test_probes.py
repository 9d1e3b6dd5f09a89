"""The probes of `make test-gpu`, as far as the simulator can answer them."""

import ctypes
import json
import os
import sys
from unittest import mock

import pytest

import simgpu
from harness import CHECKOUT, MIB, NATIVE, in_child, python
from pageweave.selftest import probes, problems
from pageweave.selftest.probes import driver, pages
from simgpu.stand_ins import launch_probe_kernel

PROBE = CHECKOUT / "tests" / "gpu" / "probe.py"
sys.path.append(str(PROBE.parent))

import probe  # noqa: E402
from driver_probes import contract, full_name, host_memory, measurements  # noqa: E402

on_real_data = in_child(conf=NATIVE, numerics=True)


def test_the_simulator_refuses_what_the_driver_is_documented_to_refuse(tmp_path):
    names = ["odd_mappings", "odd_pins", "without_a_context", "after_a_fork", "a_full_gpu"]
    path, card = tmp_path / "report.json", "data:real,context:0,memory:300M"
    python(PROBE, "--report", path, "--only", *names, conf=NATIVE, card=card)
    report = json.loads(path.read_text())
    accepted = {question for question, code in report["odd_mappings"].items() if not code}
    assert accepted == {
        "map a handle twice",
        "unmap two mappings at once",
        "release a mapped handle",
    }
    assert report["a_full_gpu"]["first to fail"] == "cuMemCreate gave 2"


def test_the_coherence_probe_fails_when_its_kernels_do_nothing():
    done = python(PROBE, "--only", "alias_coherence", conf=NATIVE, check=False)
    assert done.returncode
    assert "the kernels did not run" in done.stderr


def test_a_wrong_answer_fails_the_run_even_without_assertions():
    card = "data:real,alias:incoherent"
    done = python(
        PROBE, "--only", "odd_mappings", conf=NATIVE, card=card, check=False, PYTHONOPTIMIZE=1
    )
    assert done.returncode
    assert "not seen at the other" in done.stderr


@pytest.mark.parametrize(
    ("card", "names"),
    [
        ("host_pages:off", ["description", "mapping_costs", "host_pages"]),
        ("alias:refused", ["odd_mappings", "alias_coherence", "many_mappings"]),
        ("vmm:off", ["a_full_gpu"]),
        ("pinned:1M", ["zero_copy"]),
    ],
)
def test_figures_and_clean_refusals_pass(card, names):
    python(PROBE, "--only", *names, conf=NATIVE, card=card)


def test_a_simulator_that_gives_no_answer_fails_the_run(monkeypatch):
    monkeypatch.setattr(probe, "ask", mock.Mock(side_effect=[{"copy": 1}, {"failed": "status 1"}]))
    monkeypatch.setattr(sys, "argv", ["probe.py", "--only", "odd_pins"])
    with pytest.raises(SystemExit, match="odd_pins, simulated: status 1"):
        probe.main()


# The rest run in a child each, so what they replace need not be put back.


def intercept(name, replacement):
    """Calls `replacement` with the driver's function and the arguments, in that one's place."""
    lookup = driver.function
    driver.function = lambda asked: (
        (lambda *arguments: replacement(lookup(name), *arguments))
        if asked == name
        else lookup(asked)
    )


def spoil(address):
    """Changes a byte, on the host or on the simulated card, once all work is done."""
    driver.call("cuCtxSynchronize")
    ctypes.c_ubyte.from_address(address).value ^= 0x40


def run(name):
    return probes.run(full_name(name))


def is_wrong(name, message):
    with pytest.raises(problems.WrongAnswerError, match=message):
        run(name)


@on_real_data
def test_a_mapping_must_outlive_its_handle():
    written = driver.write = mock.Mock(wraps=driver.write)
    intercept("cuMemRelease", lambda real, handle: spoil(written.call_args[0][0]) or real(handle))
    is_wrong("odd_mappings", "lost its data")
    intercept("cuMemRelease", lambda *_: problems.NOT_SUPPORTED)
    is_wrong("odd_mappings", "releasing a mapped handle gave 801")


@on_real_data
def test_an_accepted_copy_of_registered_memory_must_be_right():
    intercept("cuMemcpyHtoDAsync_v2", lambda real, to, *rest: real(to, *rest) or spoil(to) or 0)
    is_wrong("odd_pins", "changed it")


@on_real_data
def test_a_thread_that_gives_no_answer_fails():
    contract._everyday_calls = mock.Mock(side_effect=OSError("no answer"))
    with pytest.raises(OSError, match="no answer"):
        run("without_a_context")


@on_real_data
def test_a_forked_child_must_not_read_other_data():
    pins = []
    intercept("cuMemHostAlloc", lambda real, out, *rest: pins.append(out._obj) or real(out, *rest))
    os.register_at_fork(after_in_child=lambda: ctypes.memset(pins[0].value, 0, MIB))
    is_wrong("after_a_fork", "other data")


@on_real_data
def test_aliases_must_be_coherent():
    pages.ROUNDS, pages.launch = 4, launch_probe_kernel
    assert set(run("alias_coherence").values()) == {0}
    simgpu.configure("alias:incoherent")
    is_wrong("alias_coherence", "unsafe on this GPU: 'small kernels' missed")


@on_real_data
def test_the_last_words_written_through_an_alias_must_be_right():
    def launch(name, threads, stream, words, value, count, overlapping):
        launch_probe_kernel(name, threads, stream, words, value, count)
        if value == pages.ROUNDS - 1:
            spoil(words + 4 * threads - 1)

    pages.ROUNDS, pages.launch = 4, launch
    is_wrong("alias_coherence", "left wrong words")


def offer_host_pages():
    """The simulator has none, so its own pages stand in."""
    host_memory.OPERAND = 4 * MIB
    host_memory.create = lambda size, location: driver.create(size)
    host_memory.granularity = lambda location: driver.granularity()


@pytest.mark.parametrize("name", ["zero_copy", "host_pages"])
@on_real_data
def test_operators_must_give_the_same_results_on_host_memory(name):
    import torch

    offer_host_pages()
    assert "atomics" in json.dumps(run(name))

    def off_by_one(real):
        """At the first call, which is the one on host memory."""
        errors = iter([1])
        return lambda *arguments: real(*arguments) + next(errors, 0)

    for owner, function, label in [
        (torch.Tensor, "__matmul__", "cuBLAS"),
        (torch, "conv2d", "cuDNN"),
        (torch.Tensor, "index_add_", "atomics"),
    ]:
        with mock.patch.object(owner, function, off_by_one(getattr(owner, function))):
            is_wrong(name, f"{label} gives other results")
    with mock.patch.object(torch.Tensor, "__mul__", off_by_one(torch.Tensor.__mul__)):
        is_wrong(name, "do not read what they wrote")


@on_real_data
def test_a_copy_across_host_pages_may_be_refused_but_not_wrong():
    def across(outcome):
        def copy(real, to, source, size):
            on_card = isinstance(to, int) and isinstance(source, int)
            return real(to, source, size) or (outcome(to + size - 1) if on_card else 0)

        intercept("cuMemcpy", copy)

    offer_host_pages()
    host_memory._slowdowns = lambda *_: {}
    with mock.patch.object(driver, "function", driver.function):
        across(lambda last: 1)
        assert run("host_pages")["HOST"]["copy across"] == 1
    across(lambda last: spoil(last) or 0)
    is_wrong("host_pages", "changed the data")


@on_real_data
def test_a_fault_is_no_refusal():
    intercept("cuCtxSynchronize", lambda real: 700)
    with pytest.raises(problems.DriverError, match="cuCtxSynchronize gave 700"):
        run("host_pages")


@in_child(conf=NATIVE)
def test_a_relaxed_thread_must_allocate_during_a_capture():
    # To the simulator, a call that spoils a capture is a hazard, which ends everything.
    del measurements.CAPTURES["global"], measurements.CAPTURES["thread-local"]
    intercept("cuMemFreeHost", lambda *_: 900)
    run("calls_during_capture")
    intercept("cuEventQuery", lambda *_: 900)
    is_wrong("calls_during_capture", "cuEventQuery gave")


@pytest.mark.parametrize(("kind", "sound_copies"), [("pageable", 0), ("pinned", 6)])
@in_child(conf=NATIVE, numerics=True, card="pinned:3M")
def test_timed_copies_must_be_right(kind, sound_copies):
    measurements.TRANSFER = MIB
    assert run("pinning_and_copies")["pinned MiB"] == 3
    simgpu.configure("pinned:6M")
    sound = iter([True] * sound_copies)

    def copy(real, to, source, size, stream):
        return real(to, source, size if next(sound, False) else size - 64, stream)

    intercept("cuMemcpyAsync", copy)
    is_wrong("pinning_and_copies", f"copies of {kind} memory")


@in_child(conf=NATIVE)
def test_a_full_card_must_say_that_it_is_out_of_memory():
    intercept("cuMemCreate", lambda real, *arguments: real(*arguments) and 999)
    is_wrong("a_full_gpu", "cuMemCreate gave 999")


@in_child(conf=NATIVE)
def test_released_memory_must_come_back():
    intercept("cuMemRelease", lambda *_: 0)
    is_wrong("a_full_gpu", "cannot be had again")
