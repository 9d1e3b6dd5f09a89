"""Compiles the installed pageweave's adapters for releases of PyTorch that are not installed.

The headers come from PyTorch's wheels for macOS, which are a tenth of the size of those for
Linux and hold the same ones. The adapters link to empty libraries that have the right names.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pageweave import _adapter

RELEASES = [
    *("2.3.0", "2.3.1", "2.4.0", "2.4.1", "2.5.0", "2.5.1", "2.6.0", "2.7.0", "2.7.1", "2.8.0"),
    *("2.9.0", "2.9.1", "2.10.0", "2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1"),
    *("2.15.0", "2.16.0"),
]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pageweave", "headers")


def stand_in(release: str) -> Path:
    """A folder laid out like an installed PyTorch."""
    folder = CACHE / release / "torch"
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        download = [sys.executable, "-m", "pip", "download", "-q", "--disable-pip-version-check"]
        download += ["--no-deps", "--python-version=3.12", f"--dest={scratch}"]
        download += ["--platform=macosx_14_0_arm64", f"torch=={release}"]
        subprocess.run(download, check=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            headers = [name for name in wheel.namelist() if name.startswith("torch/include/")]
            wheel.extractall(scratch, headers)
        libraries = Path(scratch, "torch", "lib")
        libraries.mkdir()
        for name in (f"lib{library}.so" for library in _adapter.LIBRARIES):
            empty = ["cc", "-shared", "-xc", os.devnull, f"-Wl,-soname,{name}", "-o", name]
            subprocess.run(empty, cwd=libraries, check=True)
        libraries.parent.rename(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("releases", nargs="*", default=RELEASES)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    wanted = {}
    for release in options.releases:
        new = _adapter.Target(release, True, stand_in(release))
        # pip's wheels have had the new C++ ABI alone since 2.7.
        for target in [new] if new.minor >= 7 else [new, new._replace(new_abi=False)]:
            for unit in _adapter.UNITS:
                wanted[options.folder / _adapter.file_name(target, unit)] = (target, unit)
    for stale in set(options.folder.glob("*.so")) - set(wanted):
        stale.unlink()

    def build(output: Path) -> str:
        if not output.exists():
            _adapter.build(*wanted[output], output)
        return output.name

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name in pool.map(build, wanted):
            print(name, flush=True)


if __name__ == "__main__":
    main()
