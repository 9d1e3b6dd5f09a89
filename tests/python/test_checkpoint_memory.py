"""Saving and resuming take little more RAM than the state, and change no byte and no error."""

import contextlib
import io
import os
import re
import resource
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save, save_file

import checkpoint_jobs as jobs
import pageweave
from harness import MIB, NATIVE, OURS, Cases, call
from paging import ALL, LIMIT, assert_nothing_escaped, moved, noise

pytestmark = pytest.mark.card
CASES = Cases()


@pytest.mark.parametrize("way", ["Pretrained", "TorchSave", "Trained"])
def test_the_peak_is_at_most_1_4_times_the_state_and_the_bits_are_the_same(way):
    def run(half, folder, conf=f"{OURS},offload:all,device_limit:{LIMIT}", way=way):
        found, said = call(jobs.run, way, half, folder, 21, True, conf=conf, numerics=True)
        assert not said
        return found

    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        saved, resumed = run("save", ours), run("resume", ours)
        assert saved.loss == resumed.loss == run("save", theirs, NATIVE).loss
        assert jobs.digests(ours) == jobs.digests(theirs) != {}
        if way == "Pretrained":
            assert run("resume", ours, way="PretrainedInHalf").peak <= 1.4
    assert saved.peak <= 1.4
    assert resumed.peak <= 1.4


@pytest.mark.parametrize("way", ["TorchSave", "Trained"])
def test_a_save_straight_after_a_step_adds_under_a_tenth_of_the_state(way, tmp_path):
    conf = f"{OURS},offload:all,device_limit:{LIMIT}"
    saved, _ = call(jobs.run, way, "save", tmp_path, 21, False, conf=conf, numerics=True)
    assert saved.added < 0.1


@contextlib.contextmanager
def in_a_new_folder():
    with tempfile.TemporaryDirectory() as folder:
        before = Path.cwd()
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def on_cpu(tensors):
    """The library saves these by itself."""
    return {name: each.cpu() for name, each in tensors.items()}


def large(count=3):
    return {f"w{seed}": noise(4 * MIB, seed).cuda() for seed in range(count)}


def are_equal(first, second):
    return first.keys() == second.keys() and all(
        torch.equal(first[name].cpu(), second[name].cpu()) for name in first
    )


def mapping_of(tensor):
    """The name of what is mapped there, and how many of its bytes are resident."""
    pattern = r"^(\w+)-(\w+) \S+ \S+ \S+ \S+ *(.*)\n(?:.*\n)*?Rss: +(\d+)"
    for start, end, name, resident in re.findall(
        pattern, Path("/proc/self/smaps").read_text(), re.M
    ):
        if int(start, 16) <= tensor.data_ptr() < int(end, 16):
            return name, int(resident) * 1024
    raise AssertionError("it is not mapped")


def is_in_a_scratch_file(tensor):
    return mapping_of(tensor)[0].endswith("(deleted)")


@CASES.add
@in_a_new_folder()
def safetensors_files_are_the_librarys_own():
    class Subclass(torch.nn.Parameter):
        pass

    tensors = {
        'é "quoted"\n\x01\x7f\\/\U0001f600': noise(9 * MIB + 4).cuda(),
        "parameter": torch.nn.Parameter(noise(4 * MIB).view(16, -1).cuda()),
        "offset": noise(MIB).cuda()[7:-9],
        "subclass": Subclass(noise(64).cuda()),
        "conjugate": torch.view_as_complex(noise(64).view(-1, 2)).cuda().conj(),
        "scalar": torch.tensor(3.0).cuda(),
        "empty": torch.empty(3, 0).cuda(),
        "on the CPU": noise(MIB),
    }
    for name in [
        "bool",
        "int8",
        "bfloat16",
        "float16",
        "int64",
        "float64",
        "float8_e5m2",
        "float4_e2m1fn_x2",
    ]:
        if dtype := getattr(torch, name, None):
            tensors[name] = (noise(960) > 0).view(3, -1).view(dtype).cuda()
    # The library writes several entries of metadata in a random order.
    for metadata in (None, {}, {"format": "é\t"}):
        save_file(tensors, Path("ours"), metadata)
        save_file(on_cpu(tensors), "theirs", metadata)
        assert Path("ours").read_bytes() == Path("theirs").read_bytes() == save(tensors, metadata)
        assert Path("ours").stat().st_mode == Path("theirs").stat().st_mode
    assert sorted(os.listdir()) == ["ours", "theirs"]


def error_of(*arguments):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        save_file(*arguments)
    return caught.type, re.sub(r"\.tmp\w+", "", str(caught.value))


@CASES.add
@in_a_new_folder()
def a_save_that_fails_raises_the_librarys_error_and_changes_no_file():
    tensors = large()
    Path("old").write_text("precious")
    Path("folder").mkdir()
    for arguments in (["missing/file"], ["folder"], ["old/file"], ["old", {"number": 1}]):
        assert error_of(tensors, *arguments) == error_of(on_cpu(tensors), *arguments)
    for bad in (torch.ones(2, 3).t(), torch.ones(2, device="meta"), torch.ones(2).to_sparse(), 7):
        ours = error_of({**tensors, "bad": bad}, "old")
        assert ours == error_of({**on_cpu(tensors), "bad": bad}, "old")
    assert "share memory" in error_of({**tensors, "tied": tensors["w0"]}, "old")[1]
    with files_limited_to(5 * MIB):
        assert error_of(tensors, "old") == error_of(on_cpu(tensors), "old")
    assert sorted(os.listdir()) == ["folder", "old"]
    assert Path("old").read_text() == "precious"


@CASES.add
@in_a_new_folder()
def a_umask_may_make_the_file_read_only():
    tensors, user = large(), os.geteuid()
    os.chmod(".", 0o777)
    before = os.umask(0o222)
    # Root may write to any file.
    os.seteuid(user or 65534)
    try:
        save_file(tensors, "ours")
        save_file(on_cpu(tensors), "theirs")
    finally:
        os.seteuid(user)
        os.umask(before)
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()
    assert os.stat("ours").st_mode == os.stat("theirs").st_mode


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@CASES.add
@in_a_new_folder()
def saving_over_a_file_leaves_the_tensors_that_were_loaded_from_it():
    tensors = large()
    save_file(tensors, "file")
    loaded = load_file("file")
    save_file({name: -each for name, each in tensors.items()}, "file")
    assert are_equal(loaded, tensors)


@CASES.add
@in_a_new_folder()
def a_mapped_file_leaves_the_ram_as_it_is_copied_but_for_what_was_changed():
    expected = {"w": noise(16 * MIB)}
    save_file(expected, "safetensors")
    torch.save(expected, "zip")
    for loaded in (load_file("safetensors"), torch.load("zip", mmap=True, weights_only=True)):
        changed = expected["w"].clone()
        for each in (loaded["w"], changed):
            each[:: MIB // 4] = 5
        loaded["w"].sum()
        assert mapping_of(loaded["w"])[1] >= 16 * MIB
        copy = loaded["w"].cuda()
        assert mapping_of(loaded["w"])[1] < MIB
        assert torch.equal(copy.cpu(), changed)
        assert torch.equal(loaded["w"], changed)
        # One that is copied again and again stays.
        for _ in range(2):
            copy.copy_(loaded["w"])
        assert mapping_of(loaded["w"])[1] >= 16 * MIB


@CASES.add
@in_a_new_folder()
def what_is_loaded_to_the_cpu_outlasts_its_file_and_is_an_ordinary_tensor():
    tensors = large(5)
    tensors["view"] = tensors["w4"][5:]
    torch.save(tensors, "file")
    descriptors = len(os.listdir("/proc/self/fd"))
    for place in ("cpu", {"cuda:0": "cpu"}, lambda storage, _: storage):
        loaded = torch.load("file", place, weights_only=True)
        assert is_in_a_scratch_file(loaded["w4"])
    assert len(os.listdir("/proc/self/fd")) == descriptors
    loaded["w4"].cuda()
    torch.save({}, "file")
    assert are_equal(loaded, tensors)
    loaded["w4"][5] = 9
    loaded["w4"].cuda()
    assert loaded["view"][0] == 9
    assert not loaded["w3"].is_shared()
    assert torch.equal(loaded["w3"].share_memory_(), tensors["w3"].cpu())


@CASES.add
def other_loads_write_no_file():
    def load(tensors, place="cpu", **options):
        file = io.BytesIO()
        torch.save(tensors, file, **options)
        file.seek(0)
        loaded = torch.load(file, place, weights_only=True)
        assert are_equal(loaded, tensors)
        return any(map(is_in_a_scratch_file, loaded.values()))

    kept = []
    assert load(large(4))
    assert not load(large(2))
    assert not load(on_cpu(large(4)))
    assert not load(large(4), _use_new_zipfile_serialization=False)
    assert not load(large(4), lambda storage, _: kept.append(storage) or storage)


@CASES.add
@in_a_new_folder()
def a_large_save_gives_memory_back_and_small_ones_cost_no_traffic():
    def held():
        offload = pageweave.stats()["offload"]
        return offload["pinned_bytes"] + offload["pageable_bytes"]

    frozen, adapter = large(24), large(3)
    for write in (torch.save, save_file):
        gradients = large(24)
        del gradients
        before = held()
        write(adapter, "adapter")
        assert held() >= before
        write(frozen, "model")
        assert held() < before - 48 * MIB
    for step in range(6):
        before = moved()[1]
        for each in frozen.values():
            each.sum()
        torch.save(adapter, "adapter")
        save_file(adapter, "adapter")
        assert step < 3 or moved()[1] - before < 4 * MIB
    assert_nothing_escaped()


@pytest.mark.parametrize("name", CASES.names())
def test(name):
    CASES.check(name, conf=ALL, numerics=True)


def load_with_no_room_for_scratch_files(obstacle):
    tensors, file = large(5), io.BytesIO()
    torch.save(tensors, file)
    if obstacle == "a folder in RAM":
        os.environ["TMPDIR"] = tempfile.tempdir = "/dev/shm"
    for _ in range(2):
        file.seek(0)
        with files_limited_to(MIB) if obstacle == "a failed write" else contextlib.nullcontext():
            loaded = torch.load(file, "cpu", weights_only=True)
        assert are_equal(loaded, tensors)
        assert not any(map(is_in_a_scratch_file, loaded.values()))


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [("a folder in RAM", "not on a local disk"), ("a failed write", "File too large")],
)
def test_a_checkpoint_stays_in_ram_if_it_must_and_one_line_says_so(obstacle, reason):
    _, [line] = call(load_with_no_room_for_scratch_files, obstacle, conf=ALL, numerics=True)
    assert line.startswith("pageweave: torch.load keeps the checkpoint in RAM")
    assert reason in line
