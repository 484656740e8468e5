"""Two processes, joined over the loopback interface."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import lab_jax
from benchmarks.harness.training import train
from tests.benchmarks.helpers import ONE_DEVICE, optimizer_plans, small_task

TIMEOUT = 300


@contextlib.contextmanager
def job(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shared = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_PROCESSES": "2",
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,  # Or it would listen on every interface.
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.benchmarks.two_process_job", *map(str, arguments)],
            cwd=Path(__file__).parents[2],
            env=shared | {"JAX_PROCESS_ID": str(rank)},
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


def test_a_job_that_loses_a_process_resumes_and_equals_one_device(tmp_path):
    with job(tmp_path, 8) as (_, victim):
        assert victim.wait(TIMEOUT) < 0
    with job(tmp_path) as processes:
        outputs = [process.communicate(timeout=TIMEOUT)[0] for process in processes]
        assert [process.returncode for process in processes] == [0, 0]

    # The checkpoint after step 4 was whole before the step in which the process was lost.
    assert json.loads(outputs[0].splitlines()[-1])[0] > 4
    assert ["Wrote" in output for output in outputs] == [True, False]
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["device"]["processes"] == 2
    for name, plan in optimizer_plans().items():
        alone = train(small_task(), plan, devices=ONE_DEVICE).column("test_loss")
        np.testing.assert_allclose(results["arms"][name]["history"]["test_loss"], alone, rtol=2e-3)
    exported = lab_jax.unpack(lab_jax.load(tmp_path / "net.safetensors"))
    np.testing.assert_array_equal(exported["kernel"].ravel(), [-4] * 8 + [4] * 8)
    np.testing.assert_array_equal(exported["bias"], range(4))
