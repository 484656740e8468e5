"""The reader on published checkpoints, flat and stacked, against their architectures' papers."""

import functools
import json
import re

import jax
import numpy as np
import pytest
import safetensors

from _lossax import model
from benchmarks.models import pretrained

TOKENS, IMAGES = np.zeros((2, 8), np.int32), np.zeros((2, 224, 224, 3), np.float32)
# For the first pattern that a name matches: its role, and its inputs and outputs when flat.
LINEAR, CONVOLUTION = ("kernel", (1,), (0,)), ("kernel", (1, 2, 3), (0,))
TABLE = "embedding", (0,), (1,)
MODELS = {
    pretrained.SMOLLM2: (
        lambda p, config: pretrained.llama(p, TOKENS, config),
        "model.layers",
        {"embed_tokens": TABLE, "norm": ("scale",), "proj": LINEAR},
    ),
    pretrained.GPT2: (
        lambda p, config: pretrained.gpt2(p, TOKENS, config),
        "transformer.h",
        {"w[tp]e": TABLE, "bias": ("bias",), "ln_": ("scale",), "c_": ("kernel", (0,), (1,))},
    ),
    pretrained.VIT: (
        lambda p, config: pretrained.vit(p, IMAGES, config),
        "vit.encoder.layer",
        {
            "cls_token": ("other",),
            "position": ("embedding", (0, 1), (2,)),
            "bias": ("bias",),
            "layernorm": ("scale",),
            "projection": CONVOLUTION,
            "weight": LINEAR,
        },
    ),
    pretrained.RESNET18: (
        lambda p, _: pretrained.resnet(p, IMAGES),
        "layer1",
        {
            "running": ("statistic",),
            "tracked": ("other",),
            "bias": ("bias",),
            r"bn\d|downsample.1": ("scale",),
            "fc": LINEAR,
            "weight": CONVOLUTION,
        },
    ),
}


@functools.cache
def checkpoint(name):
    root = pretrained.folder(name)
    with safetensors.safe_open(root / "model.safetensors", "numpy") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        params = {
            key: jax.ShapeDtypeStruct(x.get_shape(), "int32" if "I" in x.get_dtype() else "float32")
            for key, x in slices.items()
        }
    return params, json.loads((root / "config.json").read_text())


@pytest.mark.pretrained
@pytest.mark.parametrize("traced", [True, False], ids=["loss", "names"])
@pytest.mark.parametrize("stacked", [False, True], ids=["flat", "stacked"])
@pytest.mark.parametrize("name", MODELS)
def test_every_role_and_axis_is_right(name, stacked, traced):
    (apply, prefix, truth), (params, config) = MODELS[name], checkpoint(name)
    if stacked:
        params = jax.eval_shape(lambda p: pretrained.stack(p, prefix), params)
    leaves = model.read(params, (lambda p: apply(p, config).sum()) if traced else None)
    assert [leaf.name for leaf in leaves] == sorted(params)
    for leaf in leaves:
        role, *axes = next(found for key, found in truth.items() if re.search(key, leaf.name))
        depth = int(stacked and leaf.name.startswith(f"{prefix}."))
        assert leaf.role.value == role, leaf
        expected = [tuple(tuple(axis + depth for axis in side) for side in axes)] if axes else []
        assert [(x.input_axes, x.output_axes) for x in leaf.layouts] == expected, leaf
        if role != "other":
            assert leaf.stack_axes == (0,) * depth, leaf


@pytest.mark.pretrained
def test_resnet_knows_a_palace_flat_and_stacked():
    from sklearn.datasets import load_sample_image

    image = jax.image.resize(load_sample_image("china.jpg")[:, :427] / 255, (224, 224, 3), "linear")
    image = (np.asarray(image) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    params, _ = pretrained.load(pretrained.RESNET18)
    flat, stacked = (
        jax.jit(pretrained.resnet)(p, np.float32(image[None]))
        for p in (params, pretrained.stack(params, "layer1"))
    )
    assert flat.argmax() in (442, 663, 698, 832)  # ImageNet's bell cote, monastery, palace, stupa.
    np.testing.assert_allclose(flat, stacked, atol=1e-2)
