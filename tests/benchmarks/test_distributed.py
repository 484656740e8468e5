"""Two processes, joined over the loopback interface."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import lab_jax
from benchmarks.harness import cluster
from benchmarks.harness.training import train
from tests.benchmarks.helpers import ONE_DEVICE, optimizer_plans, small_task

TIMEOUT = 300
SLURM = {
    "SLURM_JOB_ID": "1",
    "SLURM_STEP_NODELIST": "127.0.0.1",
    "SLURM_NTASKS": "2",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_LOCALID": "0",
}


@contextlib.contextmanager
def job(*arguments, slurm=False):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shared = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # The job is mostly compiling.
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,  # Or it would listen on every interface.
    }
    by_hand = lambda rank: {"JAX_NUM_PROCESSES": "2", "JAX_PROCESS_ID": str(rank)}
    by_slurm = lambda rank: SLURM | {"SLURM_PROCID": str(rank)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.benchmarks.two_process_job", *map(str, arguments)],
            cwd=Path(__file__).parents[2],
            env=shared | (by_slurm if slurm else by_hand)(rank),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def finished(processes):
    outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
    return outputs, [process.returncode for process in processes]


@pytest.mark.slow
def test_a_job_that_is_stopped_and_then_loses_a_process_resumes_and_equals_one_device(tmp_path):
    with job(tmp_path, 4, "SIGTERM", slurm=True) as processes:
        outputs, codes = finished(processes)
    assert codes == [128 + signal.SIGTERM] * 2
    assert all("GPUs: all" in output for output in outputs)
    with job(tmp_path, 12, "SIGKILL") as (_, victim):
        assert victim.wait(TIMEOUT) == -signal.SIGKILL
        assert re.findall(r"step (\d+)", victim.stdout.read()) == ["8", "12"]
    with job(tmp_path) as processes:
        outputs, codes = finished(processes)
    assert codes == [0, 0]

    # The checkpoint after step 8 was whole before the step in which the process was lost.
    assert "step 8" not in outputs[0].split("step 12")[0]
    assert ["Wrote" in output for output in outputs] == [True, False]
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["device"]["processes"] == 2
    for name, plan in optimizer_plans().items():
        alone = train(small_task(), plan, devices=ONE_DEVICE).column("test_loss")
        np.testing.assert_allclose(results["arms"][name]["history"]["test_loss"], alone, rtol=2e-3)
    exported = lab_jax.unpack(lab_jax.load(tmp_path / "net.safetensors"))
    np.testing.assert_array_equal(exported["kernel"].ravel(), [-4] * 8 + [4] * 8)
    np.testing.assert_array_equal(exported["bias"], range(4))


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        (SLURM, "all"),
        (SLURM | {"SLURM_NTASKS": "8"}, "0"),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "0"}, "0"),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "all"),
        (SLURM | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "0"),
    ],
)
def test_only_a_process_that_is_alone_on_its_host_takes_every_gpu(monkeypatch, variables, gpus):
    config = {}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(jax.config, "update", config.__setitem__)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    one_gpu = lambda **_: config.update(jax_cuda_visible_devices="0")
    monkeypatch.setattr(jax.distributed, "initialize", one_gpu)
    cluster.join()
    assert config["jax_cuda_visible_devices"] == gpus
