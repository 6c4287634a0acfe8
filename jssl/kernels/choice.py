"""Chooses the optional kernels of a run: by the settings and the hardware, and then by a check at the run's sizes.

Nothing is chosen by timing, so every start makes the same choice.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
from jax.extend import core

from jssl.compute import Compute, Record
from jssl.errors import require
from jssl.kernels import attention, check, feed_forward, norm, self_attention
from jssl.kernels.declaration import Kernel, Sizes, calls_in

logger = logging.getLogger(__name__)

OWN = {kernel.name: kernel for kernel in (self_attention.SHORT, self_attention.LONG, feed_forward.KERNEL, norm.KERNEL)}
KERNELS = {attention.CUDNN.name: attention.CUDNN} | OWN

Setting = Literal["auto", "on", "off"]
Trace = Callable[[Compute], Iterable[core.ClosedJaxpr]]  # The programs that will run, traced with this Compute.
Exchange = Callable[[str | None], list[str | None]]  # Every process's value.


class Request(NamedTuple):
    setting: Setting
    key: str  # Where the user changes the setting.
    tiling: int | None = None
    by_name: bool = False  # It is then an error if the hardware cannot run the kernel.


def family_of(capability: float | None) -> str:
    """Of a GPU with this CUDA compute capability. None is a CPU."""
    if capability is None:
        return "cpu"
    return "volta" if capability < 8 else "ampere" if capability < 9 else "hopper" if capability < 10 else "blackwell"


def candidates(plain: Compute, requests: Mapping[str, Request], stored: Record | None = None) -> Compute:
    """`plain` with the kernels that are asked for and can run. `stored` is the record of the run that is resumed,
    which `auto` follows on the same kind of hardware."""
    chosen, same = {}, stored is not None and all(stored.get(key) == plain.record()[key] for key in ("family", "dtype"))
    earlier = stored["kernels"] if stored and same else None
    for name, request in requests.items():
        kernel, tiling = KERNELS[name], request.tiling
        by_default = plain.family in kernel.default_on
        if request.setting == "auto" and earlier is not None and by_default and name not in earlier:
            logger.warning("Using the plain twin of the %s kernel, as this run did before.", name)
        wanted = by_default if earlier is None else name in earlier
        if request.setting == "off" or (request.setting == "auto" and not wanted):
            continue
        if reason := unsupported(kernel, plain):
            require(not request.by_name, f"The {name} kernel cannot run: {reason}. Set {request.key}=auto.")
            logger.warning("Using the plain twin of the %s kernel, because %s.", name, reason)
        else:
            chosen[name] = (earlier or {}).get(name, 0) if tiling is None else tiling
    return plain.with_kernels(chosen)


def unsupported(kernel: Kernel, plain: Compute) -> str | None:
    if plain.interpret and kernel.name in OWN:
        return None
    if plain.family not in kernel.families or plain.dtype == jnp.float32:
        return f"it needs a GPU ({' or '.join(family.title() for family in kernel.families)}), and bf16 or fp16"
    return None


def checked(
    compute: Compute, requests: Mapping[str, Request], trace: Trace, exchange: Exchange = lambda reason: [reason]
) -> Compute:
    """`compute` without the kernels that fail their check on any process. All processes must call it."""
    chosen = compute.choice
    calls = calls_in(trace(compute.with_kernels({}))) if chosen else []
    for name in compute.choice:
        kernel = KERNELS[name]
        # An evaluation may call a kernel that the traced programs do not.
        cases = [kernel.for_check(sizes) for called, sizes in calls if called == name] or [kernel.sizes]
        if calls and name in OWN and name not in dict(calls):
            logger.info("The %s kernel suits none of the sizes here, which take the plain twin.", name)
        distinct = [sizes for index, sizes in enumerate(cases) if sizes not in cases[:index]]
        reasons = exchange(next(filter(None, (_obstacle(kernel, compute, sizes) for sizes in distinct)), None))
        if reason := next(filter(None, reasons), None):
            reason += f", on process {reasons.index(reason)}" if len(reasons) > 1 else ""
            request = requests[name]
            require(
                request.setting != "on",
                f"The {name} kernel failed its check: {reason}. Set {request.key}=auto to run without it.",
            )
            logger.warning("Using the plain twin of the %s kernel, because %s.", name, reason)
            del chosen[name]
    if own := [name for name in chosen if name in OWN]:
        logger.info("jssl's own kernels run where their sizes allow: %s.", ", ".join(own))
    return compute.with_kernels(chosen)


def _obstacle(kernel: Kernel, compute: Compute, sizes: Sizes) -> str | None:
    # First, because a hang or an illegal access cannot be caught.
    slowly = ", in the interpreter, which is slow" if compute.interpret else ""
    logger.info("Checking the %s kernel at %d tokens%s.", kernel.name, sizes["tokens"], slowly)
    reason = check.obstacle(kernel, compute, sizes)
    return reason and reason.encode("ascii", "replace").decode()[:200]  # Processes exchange only short messages.


def for_inference(plain: Compute, setting: Setting, trace: Trace, device: object) -> Compute:
    """The checked choice for one process on one device. `setting` is that of our own kernels."""
    require(setting in get_args(Setting), f"kernels is {setting!r}; choose from {', '.join(get_args(Setting))}.")
    plain = dataclasses.replace(plain, family=family_of(capability_of(device)))
    requests = dict.fromkeys(OWN, Request(setting, "kernels"))
    if plain.dtype != jnp.float32:
        requests[attention.CUDNN.name] = Request("auto", "kernels")
    return checked(candidates(plain, requests), requests, trace)


def capability_of(device: object) -> float | None:
    return float(device.compute_capability) if hasattr(device, "compute_capability") else None
