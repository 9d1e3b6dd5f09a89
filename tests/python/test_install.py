"""Each way of installing, into a new environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest
import torch

from harness import CHECKOUT, NATIVE, WORKLOADS, environment, python

pytestmark = pytest.mark.once


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, CHECKOUT)
    return next(folder.glob("*.tar.gz"))


def wheel_with_adapters(_, folder):
    release = torch.__version__.partition("+")[0]
    run(sys.executable, CHECKOUT / "scripts" / "prebuild.py", folder / "prebuilt", release)
    prebuilt = f"cmake.define.PAGEWEAVE_PREBUILT={folder / 'prebuilt'}"
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, "-C", prebuilt, CHECKOUT)
    return next(folder.glob("*.whl"))


def source_distribution(sdist, _):
    return sdist


def git_url(sdist, folder):
    run("tar", "-xf", sdist, "-C", folder)
    source = next(folder.glob("pageweave-*"))
    (source / "PKG-INFO").unlink()
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init"], ["add", "-A"], [*identity, "commit", "-m", "All"]):
        run("git", "-C", source, *command)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("source", [wheel_with_adapters, source_distribution, git_url])
def test_it_installs_and_runs_the_finetune(source, sdist, tmp_path):
    home = tmp_path / "a new environment"
    run(sys.executable, "-m", "venv", "--without-pip", home)
    interpreter = home / "bin" / "python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        interpreter,
        "install",
        "--no-deps",
        source(sdist, tmp_path),
    )
    # PyTorch is borrowed from this environment, whose own start-up hook does not come with it.
    site = next(home.glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    path = run(home / "bin" / "pageweave", "path").stdout.strip()
    assert path.startswith(str(home))
    variables = environment(f"backend:{path},offload:auto", "pinned:200M")
    if source is wheel_with_adapters:
        variables |= {"PATH": "/nowhere", "CXX": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    job = (interpreter, WORKLOADS / "finetune.py", "--steps=1")
    done = run(*job, env=variables, cwd=tmp_path)
    assert "finished" in done.stdout
    assert "is off" not in done.stderr
    assert "compiling" not in done.stderr or source is not wheel_with_adapters


def test_the_cmake_package_builds_the_example_and_exports_only_its_own_names(tmp_path):
    cmake = shutil.which("cmake")
    run(cmake, "--install", CHECKOUT / "build", "--prefix", tmp_path / "prefix")
    prefix = f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}"
    run(cmake, "-S", CHECKOUT / "examples" / "c", "-B", tmp_path / "example", prefix)
    run(cmake, "--build", tmp_path / "example")
    done = run(tmp_path / "example" / "stitch", env=environment(NATIVE))
    allocated, held = map(int, re.findall(r"(\d+) MiB", done.stdout))
    assert allocated == 512 <= held < 560

    library = next((tmp_path / "prefix").rglob("libpageweave.so"))
    exported = {
        line.split()[-1] for line in run("nm", "-D", "--defined-only", library).stdout.splitlines()
    }
    header = "".join(each.read_text() for each in (tmp_path / "prefix" / "include").iterdir())
    assert exported == set(re.findall(r"PAGEWEAVE_API [^(#]*?(pageweave_\w+)\(", header))


def test_unnamed_the_hook_imports_nothing_but_itself():
    listing = "import sys; print(*sys.modules)"
    with_hook = set(python("-c", listing, conf=NATIVE).stdout.split())
    without = set(python("-S", "-c", f"import site; {listing}", conf=NATIVE).stdout.split())
    ours = {"pageweave", "pageweave._hook", "pageweave._imports", "pageweave._setting"}
    assert ours <= with_hook
    assert not {"ctypes", "json", "re", "typing", "torch"} & (with_hook - without)


NEWER = """
import os, torch
torch.__version__ = "2.{}.0"
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:pageweave"
print(torch.empty(8, device="cuda").numel(), torch.cuda.get_allocator_backend())
"""


def test_a_newer_pytorch_that_the_adapter_does_not_fit_gets_one_line_and_runs(tmp_path):
    done = python("-c", NEWER.format(40), conf=NATIVE, XDG_CACHE_HOME=tmp_path)
    assert done.stdout.split() == ["8", "native"]
    [line] = [line for line in done.stderr.splitlines() if line.startswith("pageweave:")]
    assert "2.40.0" in line
    assert os.path.exists(line.split()[-1])
