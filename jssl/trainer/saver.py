"""Writes checkpoints in the background, and deletes those that are no longer wanted."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from jssl import files
from jssl.errors import JsslError
from jssl.trainer import checkpoint
from jssl.trainer.retention import Retention

_UNFINISHED = ".unfinished"  # Being written, or being deleted.


class Saver:
    def __init__(self, folder: Path, retention: Retention, timeout: int) -> None:
        self.folder, self.retention = folder.absolute(), retention
        self._saving: Path | None = None
        self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), timeout_secs=timeout)
        self._thread = ThreadPoolExecutor(1, "commit")
        self._commit: Future[None] | None = None

    def save(self, step: int, arrays: Mapping[str, jax.Array], metadata: Mapping[str, Any]) -> None:
        """Returns once the arrays are copied to the host."""
        self.wait()
        self._saving = self.folder / str(step)
        shapes = {path: [list(array.shape), array.dtype.name] for path, array in arrays.items()}
        metadata = {"format_version": checkpoint.FORMAT_VERSION, "step": step, **metadata, "arrays": shapes}
        items = ocp.args.Composite(state=ocp.args.PyTreeSave(dict(arrays)), meta=ocp.args.JsonSave(metadata))
        with self._explained():
            self._writer.save(self._saving.with_suffix(_UNFINISHED), args=items)
        self._commit = self._thread.submit(self._finish, self._saving)

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        if self._commit and self._commit.done():
            self.wait()

    def wait(self) -> None:
        if self._commit:
            with self._explained():
                self._commit.result()

    def prune(self) -> None:
        """Records the best of the committed checkpoints, then deletes those that no rule keeps."""
        if jax.process_index() != 0:
            return
        if self.retention.config.best:
            files.write_json(self.folder / "best.json", self.retention.best(self.folder))
        for step in self.retention.unwanted(self.folder):
            # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
            shutil.rmtree((self.folder / str(step)).rename(self.folder / f"{step}{_UNFINISHED}"))

    def _finish(self, target: Path) -> None:
        self._writer.wait_until_finished()
        if jax.process_index() == 0:
            written = target.with_suffix(_UNFINISHED)
            files.write_json(written / checkpoint.SIZES, checkpoint.file_sizes(written))
            written.rename(target)
            self.prune()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Tensorstore reports a full disk as a ValueError, among others.
            free = shutil.disk_usage(self.folder.parent).free / 2**30
            cause = checkpoint.root_cause(error)
            saved = checkpoint.steps(self.folder)
            resume = f"It resumes from step {saved[-1]}." if saved else "There is no earlier checkpoint."
            raise JsslError(
                f"Could not write the checkpoint {self._saving}: {cause}. The disk has {free:.1f} GiB free. Free some "
                f"space or make the folder writable, then run the same command again. {resume}"
            ) from error


def clear_unfinished(folder: Path) -> None:
    """Removes what a killed save or deletion left behind."""
    for path in folder.glob(f"*{_UNFINISHED}*"):
        shutil.rmtree(path)
