"""Joins the job's processes, finds their devices, and lets them agree."""

import collections
import contextlib
import importlib.util
import json
import logging
import os
import socket
import subprocess
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from jssl import files
from jssl.config.run import ClusterConfig
from jssl.errors import UsageError, require
from jssl.trainer import cuda_wheels, host_memory
from jssl.trainer.layout import Hardware

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MESSAGE_BYTES = 2**14
_HOW_TO_LAUNCH = "Launch one task on each node (--ntasks-per-node=1), or one for each GPU, as launch/slurm.sh allows."


def slurm_gpus(env: Mapping[str, str]) -> list[int] | None:
    """Which of the GPUs that it sees this Slurm task takes, so that a node's tasks take all. None: all of them."""
    counts = []  # SLURM_STEP_TASKS_PER_NODE reads like 8(x3),4.
    for part in env.get("SLURM_STEP_TASKS_PER_NODE", "1").split(","):
        count, _, repeats = part.rstrip(")").partition("(x")
        counts += [int(count)] * int(repeats or 1)
    tasks = counts[int(env.get("SLURM_NODEID", 0))]
    granted = int(env.get("SLURM_GPUS_ON_NODE", 0))
    listed = env.get("CUDA_VISIBLE_DEVICES", "").replace("NoDevFiles", "")
    visible = len(listed.split(",")) if listed else granted
    bound = visible < granted or "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", "")
    if bound:  # Slurm has given each task GPUs of its own.
        require(
            visible * tasks >= granted,
            f"This node has {granted} GPUs, but its {tasks} tasks see {visible} each. {_HOW_TO_LAUNCH}",
        )
    if bound or tasks == 1 or not visible:
        return None
    require(visible % tasks == 0, f"This node's {visible} GPUs cannot be shared by {tasks} tasks. {_HOW_TO_LAUNCH}")
    share, task = visible // tasks, int(env["SLURM_LOCALID"])
    return list(range(task * share, (task + 1) * share))


def initialize(config: ClusterConfig) -> None:
    """Call before anything touches a device. No launcher but Slurm is detected, so nothing probes the network."""
    env = os.environ
    if not {"XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"} & env.keys():
        env["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.9"
    cuda_wheels.warn_of_clash()
    enable_compile_cache()
    if jax.config.jax_platforms == "cpu" or not importlib.util.find_spec("jax_plugins"):  # type: ignore[attr-defined]
        host_memory.keep_between_steps()
    options: dict[str, Any] = {"local_device_ids": config.local_devices}
    if config.coordinator is not None:
        options |= {"coordinator_address": config.coordinator, "cluster_detection_method": "deactivate"}
        options |= {"num_processes": config.num_processes, "process_id": config.process_id}
        if config.coordinator.startswith(("127.", "localhost:")):
            options["coordinator_bind_address"] = config.coordinator
    elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        port = env.get("JAX_COORDINATOR_PORT") or 61440 + int(env["SLURM_JOB_ID"]) % 4096
        address = env.get("JAX_COORDINATOR_ADDRESS") or f"{_first_node(env['SLURM_STEP_NODELIST'])}:{port}"
        options |= {"coordinator_address": address, "cluster_detection_method": "deactivate"}
        options |= {"num_processes": int(env["SLURM_STEP_NUM_TASKS"]), "process_id": int(env["SLURM_PROCID"])}
        options["local_device_ids"] = config.local_devices or slurm_gpus(env)
    else:
        require(
            "SLURM_STEP_NUM_TASKS" in env or int(env.get("SLURM_JOB_NUM_NODES", 1)) == 1,
            "This job has several nodes, but only one process was started. Use launch/slurm.sh, or srun.",
        )
        if config.local_devices is not None:
            jax.config.update("jax_cuda_visible_devices", ",".join(map(str, config.local_devices)))
        return
    if not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # It would replace the trainer's SIGTERM handler.
        jax.distributed.initialize(
            **options, heartbeat_timeout_seconds=config.heartbeat_timeout, initialization_timeout=config.stall_timeout
        )


def _first_node(node_list: str) -> str:
    return subprocess.check_output(["scontrol", "show", "hostnames", node_list], text=True).split()[0]


def enable_compile_cache() -> None:
    """Cached programs are trusted code, so a folder that others could have filled is not used."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir() / "xla"))
    with contextlib.suppress(OSError):
        folder = Path(jax.config.jax_compilation_cache_dir)  # type: ignore[attr-defined]
        if folder.is_absolute():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid not in (os.getuid(), 0):
                logger.warning("The compile cache is off, because %s belongs to another user.", folder)
                jax.config.update("jax_enable_compilation_cache", False)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _use_cache_on_all_or_none() -> None:
    """Only process 0 writes the compile cache. If it found a program there that its peers must compile, they would wait
    for ever for its share of the GPU autotuning; and the job could start no sooner anyway."""
    folder = Path(jax.config.jax_compilation_cache_dir or files.cache_dir())  # type: ignore[attr-defined]
    marker = folder / exchange(f".probe-{uuid.uuid4().hex}")[0]
    with contextlib.suppress(OSError):
        if jax.process_index() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            marker.touch()
    exchange(None)
    if not all(exchange(marker.exists())):
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        logger.info(
            "The compile cache is off, because not all nodes see %s. JAX_COMPILATION_CACHE_DIR moves it.", folder
        )
    with contextlib.suppress(OSError):
        marker.unlink()


def find_hardware() -> Hardware:
    hosts = exchange(socket.gethostname())
    if jax.process_count() > 1:
        _use_cache_on_all_or_none()
    devices = sorted(jax.devices(), key=lambda d: (hosts.index(hosts[d.process_index]), d.process_index, d.id))
    local = jax.local_devices()[0]
    is_gpu = local.platform == "gpu"
    require(
        is_gpu or jax.config.jax_platforms == "cpu" or not int(os.environ.get("SLURM_GPUS_ON_NODE", 0)),  # type: ignore[attr-defined]
        "Slurm granted GPUs, but JAX finds none. Install jssl's cuda12 extra, or set JAX_PLATFORMS=cpu.",
    )
    counts = set(collections.Counter(device.process_index for device in devices).values())
    require(len(counts) == 1, f"The processes have different numbers of devices, {sorted(counts)}. Give each as many.")
    return Hardware(
        devices=devices,
        per_node=sum(hosts[device.process_index] == hosts[0] for device in devices),
        memory=min(exchange((local.memory_stats() or {}).get("bytes_limit", 0))) or None,
        is_gpu=is_gpu,
        has_bf16=not is_gpu or float(local.compute_capability) >= 8,
    )


def exchange(value: Any) -> list[Any]:
    """Every process's small JSON value, by process. All processes must call it."""
    if jax.process_count() == 1:
        return [value]
    message = json.dumps(value).encode().ljust(_MESSAGE_BYTES)
    rows = multihost_utils.process_allgather(np.frombuffer(message, np.uint8))
    return [json.loads(row.tobytes()) for row in np.asarray(rows)]


def on_first_process(function: Callable[[], T]) -> T:
    """Runs `function` on process 0. All processes get its small JSON result, or its UsageError."""
    outcome: dict[str, Any] = {}
    if jax.process_index() == 0:
        try:
            outcome = {"result": function()}
        except UsageError as error:
            outcome = {"error": str(error)[: _MESSAGE_BYTES // 8]}
    outcome = exchange(outcome)[0]
    require("error" not in outcome, outcome.get("error", ""))
    result: T = outcome["result"]
    return result
