"""What the out-of-memory error says, and which setting it names, given plain facts."""

import ctypes
import re
import shlex
import shutil
import subprocess

import pytest

from harness import CHECKOUT, GIB, MIB, OURS
from pageweave._account import KINDS, advice, disks, message
from pageweave._account.disks import Disk
from pageweave._account.job import Job
from pageweave._account.shortage import AUTO, Refusal, Shortage

pytestmark = pytest.mark.once


def account(**sizes):
    return tuple(sizes.get(kind, 0) for kind in KINDS)


# A GPU of 1 GiB that activations fill, and a host that has 13 GiB for the job.
FULL = {
    "size": 64 * MIB,
    "gpu": account(activations=GIB),
    "host": account(runtime=10 * MIB, free=16 * GIB - 10 * MIB),
    **dict.fromkeys(("capacity", "limit", "usable", "reserved", "allocated"), GIB),
    "largest_block": 64 * MIB,
    "slab_size": 2 * MIB,
    "knows_own_share": True,
    "ram": 16 * GIB,
    "ranks": 1,
    "host_limit": 16 * GIB // 3 * 2,
    "pinned_limit": 8 * GIB,
    "host_limit_option": AUTO,
    "pinned_limit_option": AUTO,
    "disk_limit_option": AUTO,
    "disk_refusal": Refusal.TURNED_OFF,
}


def error_for(pin_cap=AUTO, found=None, **given):
    """Each keyword is a field of the facts or of the job."""
    ours = {name: given.pop(name) for name, _ in Shortage._fields_ if name in given}
    facts, job = Shortage(**FULL | ours), Job(**{"setting": OURS, "is_foreseeable": True} | given)
    chosen = advice.choose(facts, job, lambda size: size <= pin_cap, lambda _: found)
    return message.for_job(facts, job, chosen)


def host_limit(size):
    return {"host_limit": size, "host_limit_option": size}


SURE = "\nTo finish the job, with up to "
UNSURE = "\nTo finish the job, provided that "
NONE = "\nNo setting would finish this job"
EXACT = "=backend:pageweave,offload:all,overflow:auto,host_limit:13G"
LEAN = (
    "(lean changes rounding), set\n  PYTORCH_CUDA_ALLOC_CONF=backend:pageweave,offload:all,lean:on,"
)
LARGE = {"size": 1200 * MIB}
PAGED = {"is_paged": True, **host_limit(13 * GIB)}
OVERFLOWING = {**PAGED, "overflow_option": AUTO}
SMALL_HOST = {"ram": 2 * GIB, "host_limit": 2 * GIB // 3 * 2}
NO_RAM = {"host": account(runtime=10 * MIB, other_processes=15 * GIB, free=GIB - 10 * MIB)}

SETTINGS = [
    ({"layer": 3, "layers": 16}, SURE, EXACT),
    ({"layers": 400}, UNSURE, EXACT),
    ({"least_cache": 13 * GIB}, NONE, "or add RAM"),
    ({"least_cache": 13 * GIB, **NO_RAM}, NONE, ", since the host has no RAM to spare."),
    ({"is_loading": True, "is_foreseeable": False}, UNSURE, EXACT),
    ({"layers": 8, "batch": 2}, UNSURE, "Its batch size is 2"),
    ({"layers": 8, "batch": 2, "uses_trainer": True}, UNSURE, "less. In Trainer, that is per_"),
    ({"largest_cache": 12 * GIB}, UNSURE, EXACT),
    ({"least_cache": 20 * GIB, "batch": 8}, NONE, "Lower the batch size, which is 8"),
    (
        {"least_cache": 20 * GIB, "batch": 1, "can_be_lean": True, "uses_trainer": True},
        NONE,
        "Use shorter inputs, or add RAM.",
    ),
    ({"layers": 40, "can_be_lean": True}, UNSURE, LEAN),
    ({"state_to_come": 20 * GIB, "batch": 8, "can_be_lean": True}, NONE, "train fewer of its"),
    ({"largest_unlean": 64 * MIB, "can_be_lean": True}, SURE, EXACT),
    ({"largest_unlean": 512 * MIB}, SURE, LEAN),
    (
        {"pin_cap": 0, "size": 2 * GIB, "largest_unlean": 2 * GIB, "request": "logits"},
        SURE,
        "The request is for logits over the whole vocabulary.",
    ),
    (LARGE, SURE, EXACT),
    (LARGE | {"pinned_limit_option": GIB}, SURE, "pinned_limit:auto"),
    (LARGE | {"pin_cap": 2 * GIB}, UNSURE, "and each operator fits the GPU"),
    (LARGE | {"pin_cap": 2 * GIB, "can_be_lean": True}, UNSURE, LEAN),
    (LARGE | {"pin_cap": GIB, "batch": 1}, NONE, "job. Use shorter inputs, or a larger GPU."),
    ({"size": 20 * GIB}, NONE, "in the 13.00 GiB of RAM that it can have. Use smaller tensors"),
    ({"size": 20 * GIB, **host_limit(100 * GIB)}, UNSURE, "provided that 100.00 GiB"),
    (SMALL_HOST, SURE, "host_limit:1664M"),
    ({"ranks": 4}, SURE, "host_limit:3456M"),
    ({"can_page": False}, UNSURE, "=backend:pageweave,overflow:auto,host_limit:13G"),
    (PAGED, SURE, "=backend:pageweave,overflow:auto"),
    (PAGED | {"largest_unlean": 64 * MIB}, SURE, "pageweave,lean:on,overflow:auto"),
    (
        OVERFLOWING | host_limit(32 * MIB) | {"overflow": Refusal.OVER_BUDGET},
        SURE,
        "=backend:pageweave,host_limit:13G",
    ),
    (
        OVERFLOWING | {"pinned_limit_option": 32 * MIB, "overflow": Refusal.OVER_PINNED_LIMIT},
        SURE,
        "=backend:pageweave,pinned_limit:auto",
    ),
    (OVERFLOWING | {"overflow": Refusal.PIN_REFUSED}, NONE, "the driver refused to pin"),
    (PAGED | host_limit(10 * MIB) | {"host_was_full": True}, SURE, "host_limit:13G"),
    (PAGED | {"host_was_full": True}, NONE, "The host is full too: host_limit is 13.00 GiB."),
]


@pytest.mark.parametrize(("given", "outlook", "words"), SETTINGS)
def test_the_setting_follows_from_the_job(given, outlook, words):
    error = error_for(**given)
    assert outlook in error
    assert words in error
    assert given.get("batch", 0) > 1 or "batch" not in error


def test_a_host_with_no_room_is_not_given_a_limit_of_nothing():
    error = error_for(host=account(other_processes=16 * GIB), layers=40, can_be_lean=True)
    assert "provided that the GPU alone is enough" in error
    assert "host_limit" not in error


def test_neither_the_driver_nor_a_disk_is_tried_for_a_job_that_needs_neither():
    assert advice.choose(Shortage(**FULL), Job(OURS), pytest.fail, pytest.fail).setting == EXACT[1:]


def disk(free, capacity=100, folder="/data"):
    return {"found": Disk(folder, free * GIB, capacity * GIB)}


def full_disk(size, refusal=Refusal.OVER_BUDGET):
    """Weights fill the host, and that many GiB of the disk."""
    unused = GIB if refusal == Refusal.DISK_FULL else 0
    return FULL_HOST | {
        "setting": f"{OURS},disk:/data",
        "disk_folder": b"/data",
        "disk": account(weights=size * GIB, free=unused),
        "disk_limit": size * GIB + unused,
        "disk_refusal": refusal,
    }


# 20 GiB more than the GPU and the RAM hold.
HUGE = {"state_to_come": 33 * GIB - 64 * MIB}
FULL_HOST = OVERFLOWING | {"host_was_full": True, "host": account(weights=13 * GIB)}
STARVED = FULL_HOST | {"host_was_full": False, "overflow": Refusal.OVER_BUDGET}
LIMITED = {"disk_limit_option": 2 * GIB, "setting": f"{OURS},disk:/data,disk_limit:2G"}

DISKS = [
    (HUGE | disk(80), SURE, f"{EXACT},disk:/data\n"),
    (HUGE | disk(80), SURE, "13.00 GiB of RAM and 70.00 GiB of disk, set"),
    (HUGE | disk(80), SURE, "so about 20.00 GiB must go to a disk. disk:FOLDER takes any folder"),
    (HUGE | disk(80), SURE, "/data has 80.00 GiB free."),
    (HUGE | disk(80) | {"is_foreseeable": False}, UNSURE, "at least 20.00 GiB must go to a disk"),
    (HUGE | disk(80) | {"ranks": 2}, UNSURE, "and 35.00 GiB of disk is enough"),
    (HUGE | disk(80, 1000), SURE, "disk:/data,disk_limit:72G\n"),
    (HUGE | disk(21), UNSURE, "disk:/data,disk_limit:21168M\n"),
    (HUGE | disk(32), UNSURE, "28.00 GiB of disk is enough"),
    (
        HUGE | disk(19),
        NONE,
        "or add RAM. Or let it go on to a disk with disk:FOLDER;",
    ),
    (HUGE, NONE, "it needs about 20.00 GiB of free space there."),
    (HUGE | disk(80, folder="/my, disk"), SURE, """,disk:"/my, disk"'\n"""),
    (HUGE | disk(80) | LARGE, SURE, f"{EXACT},disk:/data\n"),
    (HUGE | disk(80) | {"disk_folder": b"/data"}, SURE, f"{EXACT},disk:/data\n"),
    ({"layers": 40, "can_be_lean": True} | disk(900), SURE, f"{EXACT},disk:/data\n"),
    ({"layers": 40, "can_be_lean": True} | disk(900), SURE, "lean:on would need less"),
    (HUGE | disk(80) | {"setting": f"{OURS},disk:off"}, SURE, f"{EXACT},disk:/data\n"),
    (STARVED | disk(80), SURE, "pageweave,disk:/data\n"),
    (full_disk(2, Refusal.DISK_FULL) | disk(10), SURE, "disk:/data,disk_limit:11008M\n"),
    (
        full_disk(2)
        | LIMITED
        | disk(80)
        | host_limit(GIB)
        | {"is_foreseeable": False, "host": account(weights=GIB)},
        UNSURE,
        "disk:/data,host_limit:14G,disk_limit:auto\n",
    ),
    (
        full_disk(2, Refusal.NOT_REFUSED)
        | disk(80)
        | host_limit(GIB)
        | {"is_foreseeable": False, "disk_limit": 72 * GIB},
        UNSURE,
        "disk:/data,host_limit:14G\n",
    ),
    (FULL_HOST | disk(80), SURE, "=backend:pageweave,disk:/data\n"),
    (full_disk(2) | LIMITED | disk(80), SURE, "So is the disk: disk_limit is 2.00 GiB."),
    (full_disk(2) | LIMITED | disk(80), SURE, "=backend:pageweave,disk:/data,disk_limit:auto\n"),
    (full_disk(2) | LIMITED | disk(80), SURE, "\nOn the disk: weights 2.00 GiB, free 0 bytes.\n"),
    (full_disk(2) | disk(10), SURE, "2.00 GiB, which leaves a tenth of the disk free."),
    (full_disk(2) | disk(10), SURE, "=backend:pageweave,disk:/data,disk_limit:11008M\n"),
    (full_disk(90) | disk(0), NONE, "in the 13.00 GiB of RAM and 90.00 GiB of disk that it can"),
    (full_disk(2, Refusal.DISK_FULL) | disk(80), NONE, "The disk of /data has no space left, but"),
    (full_disk(2, Refusal.DISK_FULL) | disk(0), NONE, "about 2.06 GiB of disk: make room in /data"),
]


@pytest.mark.parametrize(("given", "outlook", "words"), DISKS)
def test_what_exceeds_the_ram_is_sent_to_a_disk_that_has_room(given, outlook, words):
    error = error_for(**given)
    assert outlook in error
    assert words in f"{error}\n"


@pytest.mark.parametrize(
    "given",
    [
        PAGED | host_limit(10 * MIB) | {"host_was_full": True},
        HUGE | {"can_page": False},
        HUGE | LARGE | {"pin_cap": GIB},
        {"size": 20 * GIB},
        STARVED | {"size": 8 * GIB, "all_overflowed": 8 * GIB},
    ],
    ids=[
        "more RAM would do",
        "nothing pages",
        "pinning is capped",
        "one tensor exceeds the RAM",
        "one operator does",
    ],
)
@pytest.mark.parametrize("found", [disk(900), {}], ids=["with room", "with none"])
def test_a_disk_is_not_mentioned_where_it_is_needless_or_would_not_help(given, found):
    assert "disk" not in error_for(**given, **found)


def test_a_folder_is_measured_and_left_as_it_was(tmp_path):
    assert disks.find(str(tmp_path)).capacity == shutil.disk_usage(tmp_path).total
    assert not list(tmp_path.iterdir())
    assert disks.find(str(tmp_path / "gone")).free == 0


def test_a_folder_in_ram_is_not_named_however_much_space_it_has(monkeypatch):
    monkeypatch.setenv("HOME", "/dev/shm")
    monkeypatch.setattr(disks, "_measure", lambda path: Disk(path, 1 + (path == "/dev/shm"), 2))
    assert disks.find(None).folder != "/dev/shm"


@pytest.mark.parametrize(
    ("setting", "kept"),
    [
        (
            "Backend=pageweave Offload=AUTO; verbose,headroom: 1 M,Host-Limit:1G,"
            "roundup_power2_divisions:[32:256,>:1]",
            "Backend:pageweave,verbose,headroom:1 M,roundup_power2_divisions:[32:256,>:1]",
        ),
        2 * ("""backend:"/a, b/$(it's).so",report:'"x" y'""",),
        2 * (f"trace:{'x' * 1900}",),
    ],
    ids=["loosely typed", "paths", "long"],
)
def test_a_shell_gets_the_users_other_options_unchanged(setting, kept):
    line = error_for(setting=setting).splitlines()[-1]
    wanted = f"PYTORCH_CUDA_ALLOC_CONF={kept},offload:all,overflow:auto,host_limit:13G"
    assert shlex.split(line) == [wanted]


HOLES = {"gpu": account(temporaries=GIB // 2, cache=GIB // 2), "allocated": GIB // 2}
HALF = {"gpu": account(weights=GIB // 2, free=GIB // 2), "reserved": GIB // 2}
GROWING = {"replacements": 4, "grown_size": 200 * MIB}
SHARED = {
    "gpu": account(temporaries=224 * MIB, other_processes=800 * MIB),
    "allocated": 224 * MIB,
    "reserved": 224 * MIB,
}
ESCAPED = {
    "is_paged": True,
    "escaped": 512 * MIB,
    "takers": (b"large.py:2", None, b"small.py:1"),
    "taken": (500 * MIB, 8 * MIB, 4 * MIB),
}

CAUSES = [
    ({}, "CUDA out of memory. Tried to allocate 64.00 MiB. GPU 0 has a total capacity of 1.00 GiB"),
    ({}, "\nOn the GPU: activations 1.00 GiB, free 0 bytes.\nOn the host: runtime 10.00 MiB, "),
    ({}, "\nThe GPU is full.\n"),
    ({"size": 2**60}, "Tried to allocate more than 1EB memory. "),
    (LARGE, "larger than the whole GPU"),
    ({"size": 960 * MIB}, "nearly the whole GPU (93%)"),
    (HOLES, "fragmented: 512.00 MiB is free in the cache"),
    (HOLES, "share their pages with live tensors"),
    (HOLES | {"remapping": Refusal.UNSUPPORTED}, "this GPU has no virtual memory management"),
    (HOLES | {"remapping": Refusal.TURNED_OFF}, "vmm:off forbids"),
    (HALF | {"limit": 512 * MIB}, "The limit of 512.00 MiB, from device_limit"),
    (HALF, "The driver would not provide or map more pages."),
    ({"reserved_elsewhere": 64 * MIB}, "memory pools hold 64.00 MiB"),
    (GROWING, "ever larger: one tensor has been replaced by a larger one 4 times, and is now 200"),
    (GROWING | {"uses_trainer": True}, "set eval_accumulation_steps=1."),
    ({"overflow": Refusal.OVER_BUDGET, "all_overflowed": MIB}, "With 1.00 MiB overflowed, the"),
    ({"overflow": Refusal.OVER_PINNED_LIMIT}, "counts against pinned_limit (8.00 GiB)"),
    ({"overflow": Refusal.UNSUPPORTED}, "does not share the host's addresses"),
    (
        {"overflow": Refusal.PIN_REFUSED, "can_page": False, "uses_trainer": True},
        "a larger GPU. In Trainer, that is",
    ),
    (PAGED, "One operator's tensors exceed the GPU: it needs this 64.00 MiB beside 1.00 GiB"),
    (PAGED | HOLES, "live tensors. All is paged out but 512.00 MiB that is in use or too small"),
    (ESCAPED, "512.00 MiB cannot move"),
    (ESCAPED, "500.00 MiB were taken at large.py:2. The addresses of 4.00 MiB were taken at small"),
    (ESCAPED | {"host_pages": Refusal.UNSUPPORTED}, "at least version 535"),
    (ESCAPED | {"host_pages": Refusal.TURNED_OFF}, "Without host_pages:off"),
    (ESCAPED | {"host_pages": Refusal.PIN_REFUSED}, "would not pin more host pages"),
    (ESCAPED | {"host_pages": Refusal.THREADS_BUSY}, "another thread never stopped"),
    (SHARED | {"other_processes": b"job (pid 7)"}, "hold 800.00 MiB of this GPU: job (pid 7).\n"),
    (SHARED | {"knows_own_share": False}, "runtime and other processes 800.00 MiB"),
    (SHARED | {"knows_own_share": False}, "Other processes, or other libraries in this one, hold"),
    (SHARED | {"free_on": (GIB, GIB, MIB, GIB)}, ". GPU 1 has 1.00 GiB free, GPU 3 has 1.00 GiB"),
]


@pytest.mark.parametrize(("given", "words"), CAUSES)
def test_the_error_names_what_ran_out(given, words):
    assert words in error_for(**given)


@pytest.mark.parametrize(
    ("visible", "name"), [(None, "2"), ("0,1,2", "2"), ("7,5,GPU-ab", "GPU-ab")]
)
def test_the_emptiest_gpu_is_named_as_the_variable_knows_it(visible, name, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    assert f"CUDA_VISIBLE_DEVICES={name}\n" in error_for(**SHARED, free_on=(0, GIB // 2, GIB))


def test_a_capture_and_a_missing_context_get_no_setting():
    captured = message.for_capture(Shortage(size=MIB, escaped=GIB))
    assert re.match(r"(?s)CUDA out of memory.*1.00 GiB cannot move.*code without one", captured)
    refused = message.for_missing_context(Shortage(size=MIB))
    assert re.match(r"(?s)CUDA out of memory.*context.*hold nearly all.*No setting", refused)


def test_python_lays_out_the_facts_as_the_header_does():
    claims = [f"sizeof(pageweave_shortage) == {ctypes.sizeof(Shortage)}"]
    claims += [
        f"offsetof(pageweave_shortage, {name}) == {getattr(Shortage, name).offset}"
        for name, _ in Shortage._fields_
    ]
    claims += [f"PAGEWEAVE_{each.name} == {each.value}" for each in Refusal]
    source = '#include "pageweave.h"\n' + "".join(f'_Static_assert({x}, "");\n' for x in claims)
    command = ["cc", "-fsyntax-only", f"-I{CHECKOUT / 'include'}", "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
