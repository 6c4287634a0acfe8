"""Assembles this process's groups into batches on its devices, ahead of the step."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from jssl import data, sharding
from jssl.errors import UsageError
from jssl.task import Feed, Group
from jssl.trainer.program import Program

PREFETCH = 2


@dataclasses.dataclass(frozen=True)
class _Groups:
    """Numbers one process's groups from a step on. It travels to the workers."""

    feed: Feed
    first_step: int
    indices: tuple[int, ...]

    def __call__(self, position: int) -> Group:
        steps, slot = divmod(position, len(self.indices))
        return self.feed.group(self.first_step + steps, self.indices[slot])


class Batches:
    """The batches of consecutive steps. If the task objects to the data, `objection` says why, and batches keep coming
    so that all processes can stop at one step."""

    def __init__(self, program: Program, steps: range) -> None:
        self.program, self.steps = program, steps
        self.objection: UsageError | None = None
        self._indices_AG = program.layout.group_indices()[:, sharding.local_positions(program.layout.mesh)]
        self._indices_AG = self._indices_AG.reshape(program.layout.micro_steps, -1)

    @contextlib.contextmanager
    def open(self) -> Iterator[Iterator[Group]]:
        task, per_step = self.program.task, self._indices_AG.size
        make = _Groups(task.feed, self.steps.start, tuple(self._indices_AG.ravel().tolist()))
        sharing = self.program.processes_per_node
        with (
            data.stream(
                make, len(self.steps) * per_step, self.program.inputs.workers, processes_per_host=sharing
            ) as groups,
            ThreadPoolExecutor(1, "batches") as thread,
        ):
            loads = (thread.submit(self._assemble, groups, step) for step in self.steps)
            # Submitted now, so that the workers start while the step compiles.
            ready: collections.deque[Future[Group]] = collections.deque(next(loads) for _ in self.steps[:PREFETCH])

            def batches() -> Iterator[Group]:
                while ready:
                    batch = ready.popleft().result()
                    if load := next(loads, None):
                        ready.append(load)
                    yield batch

            try:
                yield batches()
            finally:
                thread.shutdown(cancel_futures=True)

    def _assemble(self, groups: Iterator[Group], step: int) -> Group:
        shapes, leading = self.program.batch_shapes(step), self._indices_AG.shape
        local = {name: np.empty((*leading, *shape.shape[2:]), shape.dtype) for name, shape in shapes.items()}
        for slot in np.ndindex(leading):
            group = next(groups)
            try:
                self.program.task.hooks.check_group(group)
            except UsageError as error:
                self.objection = self.objection or error
            for name, array in local.items():
                array[slot] = group[name]
        return {
            name: jax.make_array_from_process_local_data(shape.sharding, local[name], shape.shape)
            for name, shape in shapes.items()
        }
