from contextlib import suppress
from pathlib import Path


def spilled_sizes(folder):
    """The sizes of the files without a name that this process has open in the folder. It needs Linux."""
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if link.readlink().parent == folder and not (status := link.stat()).st_nlink:
                found[status.st_ino] = status.st_size
    return list(found.values())
