"""One process of a job for `test_distributed.py`: ``python -m ... OUT [STEP SIGNAL]``."""

import dataclasses
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np

from benchmarks import cli
from benchmarks.harness import cluster, storage


def export_a_kernel_split_over_processes(path):
    import lab_jax

    mesh = jax.make_mesh((2,), ("data",))
    params = {"kernel": np.arange(-7.5, 8, dtype="f").reshape(4, 4), "bias": np.arange(4.0)}
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P("data")))
    params, state = jax.jit(lambda p: lab_jax.init(lab_jax.lab(1e-3), p))(params)
    assert not params["kernel"].is_fully_replicated
    lab_jax.save(path, lab_jax.pack(params, state))


def main(out, fatal_step=None, name=None):
    cluster.join()
    print("GPUs:", jax.config.values["jax_cuda_visible_devices"])
    from benchmarks.harness.report import Report
    from benchmarks.harness.run import Run
    from tests.benchmarks.helpers import optimizer_plans, small_task

    if name == "SIGKILL":
        storage.CHECKPOINT_SECONDS = 0
    run = Run(Report("job", "", {}), Path(out))

    def probe(state):
        print("step", int(state.step), flush=True)
        if str(state.step) == fatal_step and jax.process_index() == 1:
            os.kill(os.getpid(), signal.Signals[name])
        return {}

    for arm, plan in optimizer_plans().items():
        run.train(arm, small_task(), dataclasses.replace(plan, probe=probe))
    export_a_kernel_split_over_processes(Path(out, "net.safetensors"))
    cli._finish(run.report, run.out)


if __name__ == "__main__":
    cli.app = lambda **_: main(*sys.argv[1:])
    cli.main()
