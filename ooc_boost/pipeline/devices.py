"""The file system, the physical drives and the free space of a directory."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

from ooc_boost.errors import InputError
from ooc_boost.fileio.paths import find_existing_ancestor

_BLOCK_DEVICES = Path("/sys/dev/block")
_RAM_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs")
_RAM_DRIVES = ("zram", "ram")


@dataclass(frozen=True)
class Volume:
    directory: Path  # the requested directory, or its nearest existing ancestor
    file_system: int  # its device number
    drives: frozenset[str]  # empty for network and other file systems without a block device
    in_ram: bool
    free_bytes: int

    def is_on_same_device(self, other: Volume) -> bool:
        return self.file_system == other.file_system or bool(self.drives & other.drives)


def inspect_volume(path: Path) -> Volume:
    """Return the volume of the directory `path`, which need not exist yet."""
    directory = find_existing_ancestor(path)
    if not directory.is_dir():
        raise InputError(f"{directory} is a file, and a shard is a directory.")
    # Of several mounts on one point, the last hides the others.
    mount = max(
        (
            partition
            for partition in reversed(psutil.disk_partitions(all=True))
            if directory.is_relative_to(partition.mountpoint)
        ),
        key=lambda partition: len(partition.mountpoint),
        default=None,
    )
    device = directory.stat().st_dev
    drives = find_drives(_BLOCK_DEVICES / f"{os.major(device)}:{os.minor(device)}")
    in_ram = (mount is not None and mount.fstype in _RAM_FILE_SYSTEMS) or any(
        drive.startswith(_RAM_DRIVES) for drive in drives
    )
    return Volume(directory, device, drives, in_ram, shutil.disk_usage(directory).free)


def find_drives(node: Path) -> frozenset[str]:
    """Return the drives behind the sysfs block device `node`, through partitions, LVM and RAID."""
    if not node.exists():
        return frozenset()
    node = node.resolve()
    if (node / "partition").exists():
        return find_drives(node.parent)
    return frozenset[str]().union(*map(find_drives, node.glob("slaves/*"))) or frozenset([node.name])
