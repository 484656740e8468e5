"""`full_batch`: one step of each kind on Burgers' equation, beside one of `optax.lbfgs`."""

import jax
import optax

import kbfgs_jax

from ..harness.timing import Timing
from ..models import pdes
from ..peers import pinn
from ._bench import Bench


def step(bench: Bench) -> None:
    """Times the same step again and again, since steps differ in how many evaluations they take."""
    widths, points = bench.pick(((3,), 16), ((16,) * 3, 1500), ((24,) * 4, 4000))
    problem = pdes.PROBLEMS["Burgers"]
    kinds = {
        "limited-memory": kbfgs_jax.full_batch(gauss_newton=False, memory_size=50),
        "dense Broyden": kbfgs_jax.full_batch(gauss_newton=False),
        "Gauss-Newton": kbfgs_jax.full_batch(),
    }

    def timed(tx: optax.GradientTransformationExtraArgs) -> Timing:
        solver = pinn.searching(problem.terms(points, seed=0), tx)
        advance, layers = jax.jit(solver.step), problem.init(widths, seed=0)
        carry = layers, solver.init(layers)
        for _ in range(bench.pick(0, 10, 10)):
            carry = advance(*carry, 0.0)
        return bench.time(advance, *carry, 0.0)

    with jax.enable_x64(True):
        others = (
            {} if bench.size == "smoke" else {"optax.lbfgs": timed(optax.lbfgs(memory_size=50))}
        )
        for kind, tx in list(kinds.items())[: bench.pick(1, None, None)]:
            bench.row(f"a {kind} step, widths {widths}, {points} points", timed(tx), others)


CASES = {"step": step}
