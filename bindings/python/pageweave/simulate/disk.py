"""The simulated machine's disk. A folder of the run's own stands in for the one in the setting."""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from .. import _backends, _setting
from .._account import disks
from .._file_systems import is_in_ram

# What the answer calls the folder, if the setting names none.
ANY_FOLDER = "FOLDER"
_DESCRIPTION = "PAGEWEAVE_SIMULATE_DISK"
_NO_FOLDER = ("", "none", "off", "false", "no", "0")


class UnusableFolderError(Exception):
    """The command was not started."""


def _options(setting: str) -> dict[str, str]:
    whole = _setting.merge(os.environ.get("PAGEWEAVE_CONF", ""), setting)
    return {key.lower().replace("-", "_"): value for key, value in _backends.entries(whole)}


class SimulatedDisk(NamedTuple):
    folder: str  # as the setting names it; empty if the disk is off
    free: int | None  # None if the machine has no disk
    capacity: int | None

    @classmethod
    def of(cls, setting: str, free: int | None) -> "SimulatedDisk":
        """Without a size, it has the space that the setting's folder has here."""
        folder = _options(setting).get("disk", "")
        if folder.lower() in _NO_FOLDER:
            return cls("", free, free)
        if _backends.parse_size(folder) is not None:
            raise UnusableFolderError(f"disk:{folder} needs a folder; give the size with --disk")
        if free is not None:
            return cls(folder, free, free)
        path = os.path.expanduser(folder)
        if not os.path.isdir(path) or is_in_ram(path):
            raise UnusableFolderError(
                f"{folder} is {'in RAM' if os.path.isdir(path) else 'not a folder'} here; name a "
                "folder on a disk, or give the free space of another machine's with --disk SIZE"
            )
        usage = shutil.disk_usage(path)
        return cls(folder, usage.free, usage.total)

    def applied_to(self, variables: dict[str, str], stand_in: Path) -> dict[str, str]:
        """The stand-in goes in PAGEWEAVE_CONF, which the error's setting does not repeat."""
        variables = variables | {_DESCRIPTION: json.dumps(self)}
        if not self.folder or self.free is None or self.capacity is None:
            return variables
        stand_in.mkdir()
        if is_in_ram(str(stand_in)):
            raise UnusableFolderError(
                f"the simulated disk needs a real folder, but {stand_in.parents[2]} is in RAM; "
                "set TMPDIR to a folder on a disk"
            )
        public, ours = _setting.VARIABLES[0], {"disk": f'"{stand_in}"'}
        # The simulator's disk is empty, so a tenth of it is less than a tenth of the real one.
        is_default = _options(variables[public]).get("disk_limit", "auto").lower() == "auto"
        if is_default and self.capacity > self.free:
            ours["disk_limit"] = f"{max(self.free - self.capacity // 10, 0) >> 20}M"
        others = _backends.without(variables.get("PAGEWEAVE_CONF", ""), ours)
        entries = (f"{key}:{value}" for key, value in ours.items())
        return variables | {
            public: _backends.without(variables[public], ours),
            "PAGEWEAVE_CONF": _setting.merge(others, *entries),
        }


def find(named: str | None) -> disks.Disk | None:
    """For the error's advice, inside the run. A script may name a folder by itself."""
    folder, free, capacity = json.loads(os.environ[_DESCRIPTION])
    if not named:
        return None if free is None else disks.Disk(ANY_FOLDER, free, capacity)
    found = disks.find(named)
    return found._replace(folder=folder, capacity=capacity) if found and folder else found
