"""A command under `pageweave simulate` leaves every file as it was, and leaves no new one.

The commands here use no GPU, so there is no answer and the status is 2.
"""

import hashlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.once

SIMULATE = [sys.executable, "-m", "pageweave", "simulate"]
# Root's powers over mounts are what a user lacks.
AS_A_USER = ["setpriv", "--bounding-set=-sys_admin"] if os.geteuid() == 0 else []
USERS = {"as it is": [], "with no right to mount": AS_A_USER}
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]
WITHOUT_NAMESPACES = [
    *OWN_MOUNTS,
    *("sh", "-c", 'echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"', "sh"),
]


@pytest.fixture
def home(tmp_path):
    """Its name has what the options of a mount would misread."""
    home = tmp_path / "my files, a:b\\c"
    for name in ("work/run/model.pt", "work/last", "work/log.txt", "elsewhere/best.pt"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("trained")
    (home / "work/link").symlink_to(home / "elsewhere/best.pt")
    (home / "work/twin").hardlink_to(home / "work/last")
    (home / "scratch").mkdir()
    return home


def contents(folder):
    def of(path):
        status = path.lstat()
        return (status.st_mode, status.st_mtime_ns, path.read_bytes()) if path.is_file() else None

    return {path: of(path) for path in folder.rglob("*")}


def start(home, script, *options, under=()):
    ours = {"HOME": str(home), "TMPDIR": str(home / "scratch")}
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "TORCH_", "XDG_"))}
    return subprocess.Popen(
        [*under, *SIMULATE, *options, "--", "sh", "-ec", script],
        cwd=home / "work",
        env=kept | ours,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(home, script, *options, under=()):
    process = start(home, f"{script}\necho reached the end", *options, under=under)
    output = process.communicate()[0]
    assert "reached the end" in output, output
    return output


MAPPING = "import mmap; file = open('twin', 'r+b'); mmap.mmap(file.fileno(), 0)[:2] = b'no'"
EVERY_KIND_OF_CHANGE = f"""
echo junk > run/model.pt; test "$(cat run/model.pt)" = junk
echo more >> log.txt; grep -q trainedmore log.txt
echo junk > link; test "$(cat ~/elsewhere/best.pt)" = junk
{shlex.join([sys.executable, "-c", MAPPING])}; test "$(cat twin)" = noained
chmod 600 last; touch last; truncate -s 0 last; mv last previous; test ! -e last
mv run old; test -f old/model.pt; rm -r old ~/elsewhere
mkdir -p ~/.triton/cache new/deep; echo tuned > ~/.triton/cache/kernel; chmod 0 new
echo junk > "$TMPDIR/kept"; echo junk > /dev/null
"""


@pytest.mark.parametrize("user", USERS)
def test_a_command_sees_its_changes_and_nobody_else_does(home, user):
    before = contents(home)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as shared:
        run(home, f"{EVERY_KIND_OF_CHANGE}\necho junk > {shared.name}", under=USERS[user])
        assert not shared.read()
    assert contents(home) == before


@pytest.mark.parametrize("user", USERS)
def test_other_file_systems_are_covered(home, user):
    """A disk with another in it, and a single file, as containers mount them."""
    around = f"""
    mount -t tmpfs disk run; mkdir run/inner; mount -t tmpfs disk run/inner
    echo trained | tee run/a run/inner/b > /dev/null; mount --bind last log.txt
    {shlex.join(USERS[user])} "$@" || true
    echo afterwards $(ls run run/inner) $(cat run/a run/inner/b log.txt)
    """
    script = "echo junk | tee run/a run/inner/b run/new run/inner/new; echo junk > log.txt || true"
    output = run(home, script, under=[*OWN_MOUNTS, "sh", "-ec", around, "sh"])
    assert "afterwards run: a inner run/inner: b trained trained trained" in output


def in_a_crowded_folder(home, fill, script, words=""):
    """A user's overlay cannot cover a folder with a mount in it, so each entry needs a mount."""
    around = f"""
    mount -t tmpfs disk run; cd run; mkdir inner; mount -t tmpfs disk inner; {fill}; cd ..
    {shlex.join(AS_A_USER)} "$@" {words} || true
    echo afterwards $(grep -rl junk run)
    """
    return start(home, script, under=[*OWN_MOUNTS, "sh", "-ec", around, "sh"]).communicate()[0]


def test_a_crowded_folder_is_protected_and_its_newest_entries_can_be_changed(home):
    """The names are long, so that their list is more than a socket takes in one message."""
    long = "x" * 200
    fill = f"""seq -f %g{long} 4000 | xargs mkdir; echo trained > 1{long}/a; echo trained > old
    mkdir "my out" logs; echo trained > given
    touch -d yesterday *; touch -d "last week" old given logs "my out" 1{long}
    mkdir new; echo trained > new/a; echo trained > recent"""
    script = f"""cd run; echo junk | tee new/a recent inner/a made > /dev/null
    echo junk | tee "my out/a" logs/a given > /dev/null
    echo junk | tee old 1{long}/a > /dev/null || true
    echo seen $(ls | wc -l) $(cat new/a recent inner/a made old 1{long}/a)"""
    named = '"$PWD/run/my out" --logs=run/logs/a run/given'
    output = in_a_crowded_folder(home, fill, script, named)
    assert "seen 4008 junk junk junk junk trained trained\n" in output
    assert output.count("Read-only file system") == 2
    assert output.endswith("afterwards\n")


def test_among_entries_of_one_age_the_first_by_name_can_be_changed(home):
    fill = "seq -w 400 | xargs touch; touch -d yesterday *"
    script = "cd run; for name in ???; do test ! -w $name || echo writable $name; done"
    output = in_a_crowded_folder(home, fill, script)
    assert re.findall(r"writable (\d+)", output) == [f"{number:03}" for number in range(1, 301)]


def test_folders_with_too_many_entries_are_refused(home):
    fill = "seq 49990 | xargs touch; cd ..; seq 20 | xargs touch; cd run"
    output = in_a_crowded_folder(home, fill, "echo junk > run/1; echo it ran")
    assert "work/run, hold more than 50,000 entries" in output
    assert "Move most of those entries" in output
    assert "it ran" not in output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_stopped_while_the_view_is_built_never_starts(home, number):
    around = f"""
    mount -t tmpfs disk run; mkdir run/inner; mount -t tmpfs disk run/inner
    seq -f run/%g 20000 | xargs mkdir; exec {shlex.join(AS_A_USER)} "$@"
    """
    process = start(home, "echo it ran", under=[*OWN_MOUNTS, "sh", "-ec", around, "sh"])
    while not list((home / "scratch").glob("*/layers")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(number)
    # The output ends only when the child has ended too.
    assert "it ran" not in process.communicate()[0]
    if number == signal.SIGKILL:
        run(home, "true")
    assert not list((home / "scratch").iterdir())


def test_entries_may_vanish_while_the_view_is_built(home):
    churn = """
import os, sys
while os.getppid() == int(sys.argv[1]):
    for make, remove in ((os.mkdir, os.rmdir), (os.mknod, os.unlink)):
        names = [f"{make.__name__}{n}" for n in range(100)]
        list(map(make, names)), list(map(remove, names))
"""
    fill = f"{shlex.join([sys.executable, '-c', churn])} $$ & sleep 0.2"
    assert "it ran" in in_a_crowded_folder(home, fill, "echo it ran")


def test_a_process_that_outlives_the_command_changes_nothing(home):
    before = contents(home)
    # The output ends when it does.
    assert "late" in run(home, "(sleep 1; echo junk > last || true; echo late) &")
    assert contents(home) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_stopped_leaves_nothing(home, number):
    before = contents(home)
    process = start(home, "echo junk > last; echo $$; exec sleep 600")
    command = Path("/proc", process.stdout.readline().strip())
    process.send_signal(number)
    process.wait()
    deadline = time.monotonic() + 60
    while command.exists() and (command / "cwd").exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    if number == signal.SIGKILL:
        run(home, "true")
    assert contents(home) == before


def test_without_protection_the_command_runs_only_if_that_is_accepted(home):
    script = 'echo junk > last; mkdir -p "$TRITON_CACHE_DIR"'
    refused = start(home, script, under=WITHOUT_NAMESPACES)
    assert "cannot protect your files" in refused.communicate()[0]
    assert refused.returncode == 2
    assert (home / "work/last").read_text() == "trained"

    output = run(home, script, "--allow-unprotected", "--json", under=WITHOUT_NAMESPACES)
    assert json.loads(output[output.index("{") :])["files_protected"] is False
    assert (home / "work/last").read_text() == "junk\n"
    assert not list((home / "scratch").iterdir())


def test_only_downloads_and_our_own_adapter_reach_the_caches(home):
    weights = hashlib.sha256(b"weights\n").hexdigest()
    config = hashlib.sha1(b"blob 7\0config\n").hexdigest()
    script = f"""
    mkdir -p ~/.cache; cd ~/.cache; mkdir -p pageweave torch/hub/checkpoints torch/kernels
    echo compiled | tee pageweave/adapter-2.11-{"0" * 16}.so pageweave/other torch/kernels/abs
    echo weights > torch/hub/checkpoints/net-{weights[:8]}.pth
    echo junk > torch/hub/checkpoints/tuned-{weights[:8]}.pth
    mkdir -p huggingface/hub/models--a--b; cd huggingface/hub/models--a--b
    mkdir -p blobs refs snapshots/1; printf 1 > refs/main; printf 2 > refs/other
    echo weights > blobs/{weights}; echo config > blobs/{config}; echo junk > blobs/{"0" * 64}
    ln -s ../../blobs/{weights} snapshots/1/model; ln -s ../../blobs/{config} snapshots/1/config
    ln -s ../../blobs/{"0" * 64} snapshots/1/tuned; echo junk > snapshots/1/saved
    """
    run(home, script)
    kept = {
        each.name: each.read_text() for each in (home / ".cache").rglob("*") if not each.is_dir()
    }
    assert kept == {
        f"adapter-2.11-{'0' * 16}.so": "compiled\n",
        f"net-{weights[:8]}.pth": "weights\n",
        weights: "weights\n",
        "model": "weights\n",
        config: "config\n",
        "config": "config\n",
        "main": "1",
    }
    before = contents(home)
    run(home, "echo junk > ~/.cache/huggingface/hub/models--a--b/snapshots/1/model")
    assert contents(home) == before


def test_a_user_can_save_under_a_folder_of_another_user(home):
    """As in /data/me. Only root can set that up, and other users have the same in /var/tmp."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        (own := Path(folder, "data", "me")).mkdir(parents=True)
        if os.geteuid() == 0:
            os.chown(own.parent, 1234, 1234)
            os.chown(folder, 1234, 1234)
            os.chmod(folder, 0o755)
        run(home, f"echo junk > {own}/new; grep -q junk {own}/new", under=AS_A_USER)
        assert not list(own.iterdir())
