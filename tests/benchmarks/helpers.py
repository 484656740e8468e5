"""A small task, with dropout and batch normalization, for the tests of the loop."""

import functools

import jax
import numpy as np
import optax

import kbfgs_jax
import lab_jax
import landscape_jax
from benchmarks.data import datasets
from benchmarks.harness.report import Report
from benchmarks.harness.run import Run
from benchmarks.harness.training import Plan
from benchmarks.models import networks, tasks

ONE_DEVICE = jax.local_devices()[:1]
PLAN = Plan(optax.rmsprop, epochs=3, batch_size=16, hyper={"learning_rate": 0.01, "eps": 1e-4})


@functools.cache
def small_task():
    random = np.random.default_rng(0)
    images = random.integers(256, size=(90, 3, 3, 1), dtype=np.uint8)
    labels = images[:, 0, 0, 0].astype(np.int32) // 128
    pictures = datasets.Images(images[:70], labels[:70], images[70:], labels[70:], classes=2)
    return tasks.classification(networks.MLP((8,), 2, dropout=0.2), pictures)


def optimizer_plans():
    rk2_before_lab = optax.chain(landscape_jax.rk2(0.01), lab_jax.lab(0.01, eps=1e-4))
    return {
        "RK2 before LAB": Plan(rk2_before_lab, 3, 16, initialize=lab_jax.init),
        "K-BFGS": Plan(kbfgs_jax.kbfgs(), 2, 16),
    }


def new_run(out, data_dir=None, **settings):
    return Run(Report("test", "", settings), out, data_dir=data_dir, devices=ONE_DEVICE)


def losses(result):
    return np.stack([result.column(name) for name in ("step", "batch_loss", "test_loss")])
