"""Claims a work folder, and keeps what is already in it."""

import contextlib
import errno
import fcntl
import importlib.metadata
import itertools
import json
import logging
import os
import platform
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jssl
from jssl.errors import UsageError

logger = logging.getLogger(__name__)

# What a run writes. Starting afresh moves these aside, and touches nothing else.
RUN_FILES = (
    *("config.json", "metrics.jsonl", "train.log", "batch.png", "report.html"),
    *("tensorboard", "export", "nonfinite", "profile", "pictures", "results"),
)
_LIBRARIES = "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy"


@contextlib.contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Makes a trial write and takes the folder's lock, which the kernel releases however the process ends."""
    with contextlib.ExitStack() as stack:
        try:
            (workdir / "checkpoints").mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=workdir / "checkpoints") as trial:
                trial.write(os.urandom(2**16))
                trial.flush()
                os.fsync(trial.fileno())
            lock = stack.enter_context((workdir / ".lock").open("a+"))
        except OSError as error:
            raise UsageError(
                f"Cannot write to the work folder {workdir}: {error.strerror}. "
                "Free some space or make it writable, or choose another with --workdir."
            ) from error
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                lock.seek(0)
                raise UsageError(
                    f"Another job ({lock.read().strip()}) is using the work folder {workdir}. "
                    "Stop it, or choose another folder with --workdir."
                ) from error
            logger.warning("%s has no file locks: make sure that no other job uses it.", workdir)
        lock.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", file=lock, flush=True)
        yield


def unused_name(path: Path) -> Path:
    return next(name for n in itertools.count(1) if not (name := path.with_name(f"{path.name}-{n}")).exists())


def move_run_aside(workdir: Path) -> None:
    """Moves an earlier run to `previous/run-N/`."""
    # Checkpoints go first: if this is interrupted, what remains is not mistaken for a run to resume.
    names = ["checkpoints"] * any((workdir / "checkpoints").iterdir())
    if names := names + [name for name in RUN_FILES if (workdir / name).exists()]:
        target = unused_name(workdir / "previous" / "run")
        target.mkdir(parents=True)
        for name in names:
            (workdir / name).rename(target / name)
        (workdir / "checkpoints").mkdir(exist_ok=True)
        logger.info("Starting afresh. The folder's earlier run is now in %s.", target)


def is_requeued(workdir: Path) -> bool:
    """Whether the run in the folder belongs to this very Slurm job."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        job = json.loads((workdir / "config.json").read_bytes())["slurm_job"]
        return bool(job == os.environ["SLURM_JOB_ID"] and int(os.environ["SLURM_RESTART_COUNT"]))
    return False


def provenance() -> dict[str, object]:
    return {"versions": versions(), "slurm_job": os.environ.get("SLURM_JOB_ID")}


def versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"jssl": jssl.__version__, "python": platform.python_version(), **libraries}
