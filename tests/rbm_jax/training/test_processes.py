"""Two processes over the loopback interface. Run as a module, this file is one of them."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np


def train_and_anneal(**options):
    import rbm_jax  # After `jax.distributed.initialize`, since the helpers create arrays.
    from tests.rbm_jax.helpers import KEY, binary_data, dense

    rbm, data = dense(scale=0.3), binary_data()
    rbm_jax.fit(rbm, data, key=KEY, epochs=3, batch_size=8, **options)
    estimate = rbm_jax.ais(rbm, KEY, chains=8, temperatures=5, data=data, mesh=options.get("mesh"))
    return [estimate.log_z, *rbm.free_energy(data).tolist()]


def main(address, rank, folder, fatal_epoch):
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, 2, int(rank), initialization_timeout=120, **options)
    from rbm_jax._src.training import checkpoints

    checkpoints._SECONDS, epochs = 0, []

    def callback(history):
        epochs.append(len(history["step"]))
        if rank == "1" and epochs[-1] == int(fatal_epoch):
            os.kill(os.getpid(), signal.SIGKILL)

    mesh = jax.make_mesh((2,), ("data",))
    print(
        json.dumps([train_and_anneal(mesh=mesh, checkpoint_dir=folder, callback=callback), epochs])
    )


def launch(folder, fatal_epoch):
    """Runs both, and returns the second once it has ended."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    module, root = "tests.rbm_jax.training.test_processes", Path(__file__).parents[3]
    command = lambda rank: [sys.executable, "-m", module, address, rank, folder, str(fatal_epoch)]
    options = {"cwd": root, "env": os.environ | {"JAX_PLATFORMS": "cpu"}, "stdout": subprocess.PIPE}
    with subprocess.Popen(command("0"), **options) as first:
        try:
            return subprocess.run(command("1"), timeout=300, **options)
        finally:
            first.kill()


def test_a_job_that_loses_a_process_resumes_and_equals_one_device(tmp_path):
    assert launch(tmp_path, fatal_epoch=2).returncode < 0
    found, epochs = json.loads(launch(tmp_path, fatal_epoch=0).stdout.splitlines()[-1])
    assert epochs == [2, 3]
    np.testing.assert_allclose(found, train_and_anneal(), atol=1e-4)


if __name__ == "__main__":
    main(*sys.argv[1:])
