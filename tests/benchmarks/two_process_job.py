"""One process of a job for `test_distributed.py`: ``python -m ... OUT [STEP_TO_DIE_AT]``."""

import dataclasses
import json
import os
import signal
import sys
from pathlib import Path

import jax

from benchmarks import cli, storage


def main(out, fatal_step=None):
    cli._join_hosts()
    from benchmarks.report import Report
    from benchmarks.run import Run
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
    cli._finish(run.report, run.out)
    print(json.dumps(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
