"""Joining a job of several processes, and leaving it when the scheduler says so."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping

import jax
from jax.experimental import multihost_utils

from ..errors import UsageError


def join() -> None:
    """Starts JAX's distributed runtime, which finds Slurm, MPI, Kubernetes and TPU jobs itself."""
    env = os.environ
    count, rank = env.get("JAX_NUM_PROCESSES"), env.get("JAX_PROCESS_ID")
    launched = "SLURM_PROCID" in env or "OMPI_COMM_WORLD_RANK" in env
    by_hand = count and rank and env.get("JAX_COORDINATOR_ADDRESS") and not launched
    try:
        jax.distributed.initialize(
            num_processes=int(count) if count else None,
            process_id=int(rank) if rank else None,
            cluster_detection_method="deactivate" if by_hand else None,
        )
    except ValueError as error:
        raise UsageError(
            f"Cannot join a job ({error}): start under Slurm or MPI, on Kubernetes with the `k8s` "
            "extra, or set JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and JAX_PROCESS_ID."
        ) from None
    if _alone_on_its_host(env) and not env.get("JAX_LOCAL_DEVICE_IDS"):
        # Under Slurm and MPI, JAX gives a process one GPU, which would leave the others idle.
        jax.config.update("jax_cuda_visible_devices", "all")
        jax.config.update("jax_rocm_visible_devices", "all")
    # JAX's own handler only notes the signal, so the job would run on until it is killed.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def deferred_termination() -> Iterator[Callable[[], bool]]:
    """Holds back SIGTERM until the block ends, so that the block can save its work first.

    It yields a function that says whether any process of the job got the signal. All of them must
    call it together.
    """
    received: list[int] = []

    def requested() -> bool:
        if jax.process_count() == 1:
            return bool(received)
        return bool(multihost_utils.process_allgather(len(received)).any())

    if threading.current_thread() is not threading.main_thread():  # Only it may handle signals.
        yield requested
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield requested
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
    if received:
        signal.raise_signal(signal.SIGTERM)


def _alone_on_its_host(env: Mapping[str, str]) -> bool:
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:  # First, since `mpirun` may itself run under Slurm.
        return env["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    return "SLURM_NTASKS" in env and env["SLURM_NTASKS"] == env.get("SLURM_STEP_NUM_NODES")
