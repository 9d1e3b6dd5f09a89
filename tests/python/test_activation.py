"""The start-up hook, and the adapter's build."""

import shutil
import subprocess
import sys

import pytest

from harness import NATIVE, OURS, environment, notices, python
from pageweave import _library, _setting

REPORT = """
import torch, pageweave
torch.empty(1, device="cuda"), torch.empty(1, pin_memory=True)
print(torch.cuda.get_allocator_backend(), pageweave.stats()["host"]["pinned_limit"])
"""


def backend(done):
    return done.stdout.split()[0]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("backend:pageweave", "pageweave"),
        (" 'Backend = PageWeave ,' ", "PageWeave"),
        ("roundup_power2_divisions:[32:256,>:1],backend:~/lib.so,verbose", "~/lib.so"),
        ('backend:"/a, b/lib.so",verbose', "/a, b/lib.so"),
        ("backend:/it's/lib.so,verbose", "/it's/lib.so"),
        ("backend:pageweave,backend:native", "native"),
        ("trace:backend.csv", ""),
        ("", ""),
    ],
)
def test_the_backend_is_found_as_people_type_it(setting, expected):
    assert _setting.backend_in(setting) == expected


@pytest.mark.parametrize("conf", [NATIVE, "expandable_segments:True"])
def test_unnamed_it_changes_nothing(conf):
    script = """
import os, sys
before = {k: v for k, v in os.environ.items() if "ALLOC" in k or "PAGEWEAVE" in k}
assert "ctypes" not in sys.modules
import torch
torch.empty(1, device="cuda")
assert before == {k: v for k, v in os.environ.items() if "ALLOC" in k or "PAGEWEAVE" in k}
assert "libpageweave" not in open("/proc/self/maps").read()
print(torch.cuda.get_allocator_backend())
"""
    done = python("-c", script, conf=conf)
    assert backend(done) == "native"
    assert not notices(done)


SET = "os.environ['PYTORCH_CUDA_ALLOC_CONF'] = "
WANTED = f"{OURS},pinned_limit:1M,expandable_segments:True"
WAYS = {
    "shell": ({"conf": WANTED}, ""),
    "generic variable": ({"conf": NATIVE, "PYTORCH_ALLOC_CONF": WANTED}, ""),
    "own variable": ({"PAGEWEAVE_CONF": "pinned_limit:1M"}, ""),
    "script": ({"conf": NATIVE}, f"{SET}{WANTED!r}"),
    "after a search and the import": (
        {"conf": NATIVE},
        f"import importlib.util; importlib.util.find_spec('torch'); import torch; {SET}{WANTED!r}",
    ),
    "overwritten by a library": ({"conf": WANTED}, f"{SET}'roundup_power2_divisions:[32:256,>:1]'"),
    "moved by a library": (
        {"conf": WANTED},
        f"import torch; os.environ['PYTORCH_ALLOC_CONF'] = {WANTED!r}\n"
        "del os.environ['PYTORCH_CUDA_ALLOC_CONF']",
    ),
    "install": ({"conf": NATIVE}, "import pageweave; pageweave.install(pinned_limit='1M')"),
    "install after the import": (
        {"conf": NATIVE},
        "import torch, pageweave; pageweave.install(pinned_limit=2**20, stitch=True)",
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_ways_of_turning_it_on(way):
    settings, prelude = WAYS[way]
    done = python("-c", f"import os\n{prelude}\n{REPORT}", **settings)
    assert done.stdout.split() == ["pageweave", str(2**20)]
    assert not notices(done)


def test_a_library_named_by_path_is_the_only_copy_in_children_too(tmp_path):
    copy = tmp_path / "my libs" / "libpageweave.so"
    copy.parent.mkdir()
    shutil.copy(_library.PACKAGED, copy)
    show = "print({m[m.index('/') : -1] for m in open('/proc/self/maps') if 'libpageweave' in m})"
    script = f"""{REPORT}{show}
import os, subprocess, sys
sys.stdout.flush()
subprocess.run([sys.executable, "-c", {REPORT + show!r}], cwd="/", check=True)
baseline = dict(os.environ, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
subprocess.run([sys.executable, "-c", {REPORT!r}], env=baseline, check=True)
"""
    done = python(
        "-c", script, conf="backend:my libs/libpageweave.so,pinned_limit:1M", cwd=tmp_path
    )
    assert done.stdout.splitlines() == 2 * ["pageweave 1048576", str({str(copy)})] + ["native 0"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("conf", "message"),
    [
        (f"{OURS},pined_limit:1G", "unknown option 'pined_limit'; did you mean 'pinned_limit'?"),
        (f"{OURS},headroom:much", "option headroom needs a size"),
        ("backend:/no/such.so", "there is no library at /no/such.so"),
        (f"backend:{__file__}", f"{__file__} cannot be loaded as a library"),
    ],
)
def test_a_bad_setting_is_named_at_the_import(conf, message):
    done = python("-c", "print('started'); import torch", conf=conf, check=False)
    assert done.stdout == "started\n"
    assert f"ValueError: pageweave: {message}" in done.stderr


def test_set_too_late_it_says_so_and_the_job_goes_on():
    script = f"""import os, pytest, torch, pageweave
torch.empty(1, device="cuda")
{SET}{OURS!r}
with pytest.raises(RuntimeError, match="too late"):
    pageweave.install()
{REPORT}"""
    done = python("-c", script, conf=NATIVE)
    assert backend(done) == "native"
    [notice] = notices(done)
    assert "too late" in notice


@pytest.mark.once
def test_without_a_compiler_it_says_so_and_the_job_goes_on(tmp_path):
    done = python("-c", REPORT, PATH=tmp_path, XDG_CACHE_HOME=tmp_path, CXX="")
    assert backend(done) == "native"
    [notice] = notices(done)
    assert "no C++ compiler" in notice


@pytest.mark.once
def test_eight_ranks_compile_once_and_a_damaged_cache_heals(tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", REPORT],
            env=environment(XDG_CACHE_HOME=tmp_path),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for _ in range(8)
    ]
    outputs = [rank.communicate() for rank in ranks]
    assert [out.split()[:1] for out, _ in outputs] == 8 * [["pageweave"]], outputs
    assert sum("compiling" in errors for _, errors in outputs) == 1

    [adapter] = tmp_path.rglob("*.so")
    adapter.write_bytes(b"")
    assert backend(python("-c", REPORT, XDG_CACHE_HOME=tmp_path)) == "pageweave"
