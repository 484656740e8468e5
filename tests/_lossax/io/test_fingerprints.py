import dataclasses
import json
import os
import runpy
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax.sharding import NamedSharding, PartitionSpec

from _lossax.io.fingerprints import (
    check_same_run,
    examples_fingerprint,
    fingerprint,
    function_fingerprint,
    optimizer_fingerprint,
)

X = np.arange(12, dtype="f4").reshape(4, 3)
PARAMS = {"kernel": X, "bias": X[0]}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Options:
    sweeps: int


def all_fingerprints():
    """Those of things that all differ, built anew on each call."""
    values = [
        *(X, X.T, X.ravel(), X.view("i4"), X[::-1], X[:0], [X], [[X]], [X, X], {"a": X}, {"b": X}),
        *(None, 0, 0.0, False, "0", ["a", "b"], ["ab"], Options(1), Options(2)),
        *(jax.random.key(0), jax.random.key(1), jax.random.PRNGKey(0)),
        *(scipy.sparse.csr_array(X), scipy.sparse.csr_array(X[::-1])),
        *(np.array(["a", None]), np.array(["b", None]), iter([X, 2 * X])),
        *(jax.tree_util.Partial(jnp.add, X), jax.tree_util.Partial(jnp.subtract, X)),
    ]
    functions = [
        *(lambda x: x / 255, lambda x: x / 256, lambda x: x > 200, lambda x: x + X),
        *(lambda x: x + X[::-1], jax.nn.relu, jax.nn.softplus),
        lambda x: jax.lax.cond(x[0, 0] > 0, lambda: x, lambda: 2 * x),
        lambda x: jax.lax.cond(x[0, 0] > 0, lambda: x, lambda: 3 * x),
    ]
    optimizers = [
        *(optax.sgd(optax.cosine_decay_schedule(0.1, steps)) for steps in (10**6, 10**6 + 1)),
        *(optax.inject_hyperparams(optax.sgd)(rate) for rate in (0.1, 0.2)),
        *(optax.adamw(0.1, mask={"kernel": True, "bias": flag}) for flag in (True, False)),
        *(optax.MultiSteps(optax.sgd(0.1), every) for every in (5, 6)),
        *(optax.add_noise(0.1, 0.5, key=seed) for seed in (0, 1)),
        *(optax.clip(100.0), optax.clip(200.0), optax.polyak_sgd()),
    ]
    return [
        *map(fingerprint, values),
        *(function_fingerprint(fn, X) for fn in functions),
        *(optimizer_fingerprint(optimizer, PARAMS) for optimizer in optimizers),
        examples_fingerprint([PARAMS | {"bias": X}]),
    ]


def test_different_things_differ_and_another_process_agrees():
    ours = runpy.run_path(__file__)["all_fingerprints"]()
    assert len(set(ours)) == len(ours)
    program = "import runpy, sys; print(*runpy.run_path(sys.argv[1])['all_fingerprints']())"
    theirs = subprocess.check_output(
        [sys.executable, "-c", program, __file__],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"PYTHONHASHSEED": "1"},
    )
    assert theirs.decode().split() == ours


def test_devices_and_memory_layout_do_not_count():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    sharded = jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))
    both = lambda x: (fingerprint(x), optimizer_fingerprint(optax.adam(0.1), x))
    expected = both(X)
    assert both(np.asfortranarray(X)) == both(jnp.asarray(X)) == both(sharded) == expected
    with jax.set_mesh(mesh):
        assert both(sharded) == expected


def test_a_large_array_is_read_to_its_end_in_bounded_memory():
    data = np.zeros((2**14, 2**13), np.uint8)
    tracemalloc.start()
    before = fingerprint(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    data[-1, -1] = 1
    assert fingerprint(data) != before
    assert peak < data.nbytes / 3


def test_examples_count_in_any_order_and_batches_but_with_their_labels_and_repeats():
    def loader(rows, labels, parts):
        return zip(np.array_split(X[rows], parts), np.array_split(labels, parts), strict=True)

    same = lambda rows, parts: examples_fingerprint(loader(rows, np.array(rows), parts))
    assert same([0, 1, 2, 3], 1) == same([2, 0, 3, 1], 3)
    assert len({same([0, 1], 1), same([0, 1, 2, 2], 1), same([0, 1, 3, 3], 1)}) == 3
    assert same([0, 1], 1) != examples_fingerprint(loader([0, 1], np.array([1, 0]), 1))


@pytest.mark.parametrize("value", [object(), lambda x: x])
def test_what_cannot_be_told_apart_is_refused(value):
    with pytest.raises(TypeError, match="no fingerprint"):
        fingerprint({"a": value})


def test_the_setting_that_differs_is_named():
    run = {"`sizes`": (1, 2), "`data`": fingerprint(X), "`rate`": float("nan")}
    stored = json.loads(json.dumps(run))
    check_same_run(stored, run | {"newer": 1}, "folder", "Move.")
    with pytest.raises(ValueError, match=r"folder holds a run whose `data` differs\. Move\."):
        check_same_run(stored, run | {"`data`": fingerprint(-X)}, "folder", "Move.")
    with pytest.raises(ValueError, match=r"`sizes` is \[1, 2\], not \(1, 3\)"):
        check_same_run(stored, run | {"`sizes`": (1, 3)}, "folder", "Move.")
