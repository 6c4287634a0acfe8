"""Explains the failures of devices, peers and disks."""

import contextlib
import errno
from collections.abc import Iterator

import jax

from jssl.errors import JsslError, UsageError


@contextlib.contextmanager
def explained_failures() -> Iterator[None]:
    """Turns the failures that users can do something about into messages."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        first_line = str(error).partition("\n")[0][:300]
        if "RESOURCE_EXHAUSTED" in first_line or "out of memory" in first_line.lower():
            raise UsageError(
                f"The device is out of memory ({first_line}). Set train.remat to matmuls or full, lower "
                "train.micro_batch_size and train.group_size, or shard over more devices with sharding.fsdp. "
                "`jssl plan` finds a setting that fits. If it was evaluating, lower evaluation.batch_size."
            ) from error
        if any(library in first_line.lower() for library in ("gloo", "nccl")):
            raise JsslError(
                f"Lost contact with a peer ({first_line}). Run the same command again to resume."
            ) from error
        raise
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES):
            raise
        raise JsslError(
            f"Could not write to the work folder: {error}. Free some space or make it writable, then run the same "
            "command again to resume from the last checkpoint."
        ) from error
