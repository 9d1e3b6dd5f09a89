"""Moving what a simulated run has downloaded into the usual caches, so that it is fetched once.

A script can save into a cache too. So a download is kept only if it has the hash that its name
gives, which nothing that was computed can have, and it never replaces another.
"""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
from pathlib import Path

# Newer releases of huggingface_hub otherwise name large files by a hash of their own.
VARIABLES = {"HF_HUB_DISABLE_SHARED_BLOBS": "1"}
_GIT_HASH_DIGITS = 40


def _folder(default: Path, *variables: str) -> Path:
    chosen = next(filter(None, map(os.environ.get, variables)), default)
    return Path(os.path.expandvars(os.path.expanduser(chosen))).resolve()


def _digest(file: Path, is_git_object: bool = False) -> str:
    digest = hashlib.sha1(b"blob %d\0" % file.stat().st_size) if is_git_object else hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _is_new_file(file: Path, target: Path) -> bool:
    return file.is_file() and not file.is_symlink() and not os.path.lexists(target)


def _move(file: Path, target: Path) -> None:
    """Never leaves a partly copied file under the final name."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        Path(shutil.move(file, folder)).rename(target)


def _keep_hugging_faces(written: Path, cache: Path) -> None:
    """Each repository has blobs, snapshots that link to them, and refs that name snapshots."""
    for blob in written.glob("*/blobs/*"):
        target = cache / blob.relative_to(written)
        is_git_object = len(blob.name) == _GIT_HASH_DIGITS
        if _is_new_file(blob, target) and _digest(blob, is_git_object) == blob.name:
            _move(blob, target)
    for link in (each for top in written.glob("*/snapshots") for each in top.rglob("*")):
        target = cache / link.relative_to(written)
        if link.is_symlink() and not os.path.lexists(target):
            blobs = cache / link.relative_to(written).parts[0] / "blobs"
            blob = Path(os.path.normpath(target.parent / link.readlink()))
            if blob.parent == blobs and blob.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.symlink_to(link.readlink())
    for ref in written.glob("*/refs/*"):
        target = cache / ref.relative_to(written)
        snapshots = [os.fsencode(each.name) for each in target.parents[1].glob("snapshots/*")]
        if _is_new_file(ref, target) and ref.read_bytes() in snapshots:
            _move(ref, target)


def _keep_pytorchs(written: Path, cache: Path) -> None:
    """A name such as resnet18-f37072fd.pth has the start of the hash."""
    for file in written.glob("*"):
        start = re.search(r"-([0-9a-f]{8,})\.", file.name)
        if start and _is_new_file(file, cache / file.name) and _digest(file).startswith(start[1]):
            _move(file, cache / file.name)


def _keep_our_adapters(written: Path, cache: Path) -> None:
    """They take a minute to compile, and depend on PyTorch alone, not on the GPU."""
    for file in written.glob("*.so"):
        is_one = re.fullmatch(r"[a-z]+-2\.\d+-[0-9a-f]{16}\.so", file.name)
        if is_one and _is_new_file(file, cache / file.name):
            _move(file, cache / file.name)


def keep(folder: Path, changes: Path) -> None:
    """`changes` holds what the run wrote under the real `folder`."""
    caches = _folder(Path("~/.cache"), "XDG_CACHE_HOME")
    hugging_face = _folder(caches / "huggingface", "HF_HOME")
    keepers = {
        _folder(hugging_face / "hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"): _keep_hugging_faces,
        _folder(caches / "torch", "TORCH_HOME") / "hub" / "checkpoints": _keep_pytorchs,
        (caches / "pageweave").resolve(): _keep_our_adapters,
    }
    for cache, keep_from in keepers.items():
        # If the cache is full or read-only, the next run downloads the files again.
        with contextlib.suppress(OSError):
            if cache.is_relative_to(folder):
                keep_from(changes / cache.relative_to(folder), cache)
