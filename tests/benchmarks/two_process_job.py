"""One process of a job for `test_distributed.py`: ``python -m ... OUT [STEP_TO_DIE_AT]``."""

import dataclasses
import json
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np

from benchmarks import cli
from benchmarks.harness import storage


def export_a_kernel_split_over_processes(path):
    import lab_jax

    mesh = jax.make_mesh((2,), ("data",))
    params = {"kernel": np.arange(-7.5, 8, dtype="f").reshape(4, 4), "bias": np.arange(4.0)}
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P("data")))
    params, state = jax.jit(lambda p: lab_jax.init(lab_jax.lab(1e-3), p))(params)
    assert not params["kernel"].is_fully_replicated
    lab_jax.save(path, lab_jax.pack(params, state))


def main(out, fatal_step=None):
    cli._join_hosts()
    from benchmarks.harness.report import Report
    from benchmarks.harness.run import Run
    from tests.benchmarks.helpers import optimizer_plans, small_task

    storage.CHECKPOINT_SECONDS = 0
    run, steps = Run(Report("job", "", {}), Path(out)), []

    def probe(state):
        steps.append(int(state.step))
        if str(steps[-1]) == fatal_step and jax.process_index() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return {}

    for name, plan in optimizer_plans().items():
        run.train(name, small_task(), dataclasses.replace(plan, probe=probe))
    export_a_kernel_split_over_processes(Path(out, "net.safetensors"))
    cli._finish(run.report, run.out)
    print(json.dumps(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
