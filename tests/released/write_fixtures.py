"""Writes `9bce9a9.zip`: a file of each format that commit stored, and its manual's examples.

Run it with that commit's code, never with today's:

    git worktree add ../release 9bce9a9
    PYTHONPATH=../release python tests/released/write_fixtures.py

`expected.npz` in the archive has what that code computed from the files.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import problems
from flax import nnx

import lab_jax
import landscape_jax
import rbm_jax


def optimizer_states():
    for name, build in problems.OPTIMIZERS.items():
        tx, params = build(), problems.initial_params()
        train = problems.trainer(tx)
        start = (params, tx.init(params)) if "kbfgs" in name else lab_jax.init(tx, params)
        (params, state), _ = train(*start)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(Path("states", name).resolve(), {"params": params, "state": state})
        yield f"{name}/losses", train(params, state)[1]
        if "kbfgs" not in name:
            for path, leaf in jax.tree.leaves_with_path(lab_jax.latent_params(params, state)):
                yield f"{name}/latent{jax.tree_util.keystr(path)}", leaf


def packed_model():
    rules = {
        "binary": lab_jax.binary(channel_axis=-1),
        "ternary": lab_jax.ternary(two_scales=True),
        "log": lab_jax.multibit(3, "log"),
    }
    kernel = jax.random.normal(jax.random.key(0), (3, 11, 4))
    tx = lab_jax.lab(1e-3, quantizer=rules, mask=dict.fromkeys(rules, True))
    params, state = lab_jax.init(tx, dict.fromkeys(rules, kernel) | {"log": jnp.bfloat16(kernel)})
    plain = {
        "float8": jnp.array([0.5, -2], jnp.float8_e4m3fn),
        "float64": np.array([1 / 3]),
        "complex": np.complex64([1j]),
        "count": np.int32(7),
    }
    lab_jax.save("lab.safetensors", lab_jax.pack(params, state) | {"key": jax.random.key(5)})
    # The release wrote this one, but could not read it.
    lab_jax.save("lab_dtypes.safetensors", lab_jax.pack(params, state) | plain)
    yield from ((f"packed/{name}", np.float32(leaf)) for name, leaf in params.items())


def rbms():
    rngs, grey = nnx.Rngs(0), rbm_jax.Multinary(7)
    models = {
        "gaussian": rbm_jax.RBM(6, 3, visible=rbm_jax.Gaussian(0.5, learn_scale=True), rngs=rngs),
        "stack": rbm_jax.Stack(
            rbm_jax.ConvRBM((3, 2, 1), 2, (2, 2), visible=grey, hidden=grey, rngs=rngs),
            rbm_jax.RBM(2, 2, visible=grey, rngs=rngs),
        ),
    }
    for name, model in models.items():
        rbm_jax.fit(model, problems.BITS, key=rngs(), epochs=5, progress=False)
        rbm_jax.save(f"rbm_{name}.safetensors", model)
        yield f"{name}/codes", model(problems.BITS)
        yield f"{name}/rebuilt", model.reconstruct(problems.BITS)
        if name == "gaussian":
            yield "gaussian/log_likelihood", rbm_jax.log_likelihood(model, problems.BITS)
    for name, own in (("default", False), ("own", True)):
        kernel, history = problems.fit_rbm(f"fit_{name}", own_optimizer=own, stop_after=2)
        yield f"fit_{name}/kernel", kernel
        yield f"fit_{name}/history", json.dumps(history)


def surfaces():
    checkpoints = list(np.float32(np.arange(18).reshape(3, 6) ** 2 % 5))
    plane = landscape_jax.pca_plane(checkpoints, num=3)
    (surface := landscape_jax.evaluate(problems.metrics, plane, problems.BITS)).save("surface.npz")
    yield from ((f"surface/{name}", values) for name, values in surface.values.items())
    yield "surface/axes", surface.axes
    yield "surface/path", surface.trajectory.coordinates
    yield "surface/path_loss", surface.trajectory.values["loss"]

    half_done = problems.line_surface("resume.npz")
    half_done["loss"][:] += 1e-10  # Far below float32's rounding; it marks the points as stored.
    yield "resume/loss", half_done["loss"].copy()
    half_done.computed[6:] = False
    for values in half_done.values.values():
        values[6:] = np.nan
    half_done.save("resume.npz")


def runs():
    from benchmarks import cli, storage

    def run(out):
        cli.app([*problems.COMMAND.split(), "--out", out], standalone_mode=False)

    def save_and_stop(self, state, history):
        save(self, state, history)
        if history[-1]["epoch"] == 2 and list(Path("run/state").glob("*.msgpack")):
            raise InterruptedError  # In the second arm.

    run("unbroken")
    shutil.move("unbroken/results.json", "results.json")
    shutil.rmtree("unbroken")
    save, storage.CHECKPOINT_SECONDS = storage.Checkpoints.save_if_due, 0
    stopping = mock.patch.object(storage.Checkpoints, "save_if_due", save_and_stop)
    with stopping, contextlib.suppress(InterruptedError):
        run("run")


def data_cache():
    from benchmarks import tfds

    examples = [
        {"image": np.full((28, 28, 1), 20 * i, np.uint8), "label": i % 3} for i in range(12)
    ]
    splits = {"train": examples[:10], "test": examples[10:]}
    builder = types.SimpleNamespace(name="mnist", as_data_source=lambda split: splits[split])
    os.environ["XDG_CACHE_HOME"] = "cache"
    with mock.patch.object(tfds, "_prepared", return_value=builder):
        tfds.load("mnist")


def manual():
    root = Path(lab_jax.__file__).parents[1]
    Path("manual").mkdir()
    for page in [root / "README.md", *root.glob("docs/**/*.md")]:
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
            Path("manual", f"{page.stem}.py").write_text("\n".join(blocks), "utf-8")


if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name("9bce9a9")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        expected = [*packed_model(), *rbms(), *surfaces(), *optimizer_states()]
        np.savez("expected.npz", **dict(expected))
        runs()
        data_cache()
        manual()
        shutil.make_archive(str(archive), "zip", folder)
