"""The data's part of the cache folder, which any number of processes on any hosts may fill at once.

Locks only spare them the same work: on many cluster file systems a lock excludes nobody on another host.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jssl import files

log = logging.getLogger(__name__)

_VERSION = 5  # Part of every folder's name: a new layout or a new rule of scanning starts afresh.


@contextlib.contextmanager
def cache_entry(key: Sequence[object]) -> Iterator[Path]:
    """A folder of the cache, locked so that of many processes one fills it and the others wait."""
    name = hashlib.sha256(ascii((_VERSION, *map(str, key))).encode()).hexdigest()[:24]
    home = files.cache_dir().absolute() / "data" / name
    try:
        home.mkdir(parents=True, exist_ok=True)
        lock = (home / "lock").open("w")
    except OSError as error:
        log.warning("Cannot keep data indexes in %s (%s). Set JSSL_CACHE to a writable folder.", home.parent, error)
        (home := Path(_scratch().name) / name).mkdir(exist_ok=True)
        lock = (home / "lock").open("w")
    with lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield home


def write_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """Makes `folder` with the files that `fill` writes, unless it exists. Of several writers the first wins: on NFS,
    replacing a file would kill the processes that have mapped it on other hosts."""
    if folder.is_dir() and any(folder.iterdir()):
        return
    try:
        with files.atomic(folder) as partial:
            partial.mkdir()
            fill(partial)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="jssl-index-")
