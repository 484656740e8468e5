"""Llama, GPT-2, ViT and ResNet as plain functions of their published checkpoints, for inference.

Parameters are the flat dictionaries that the checkpoints hold, under PyTorch's names. Repeated
blocks run in a Python loop, or under `lax.scan` once `stack` has joined them.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import safetensors.flax
from jax import lax

from _lossax.checks import import_extra

from ..errors import UsageError

Params: TypeAlias = dict[str, jax.Array]
Config: TypeAlias = dict[str, Any]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
VIT = "google/vit-base-patch16-224"
RESNET18 = "timm/resnet18.a1_in1k"


def folder(model: str) -> Path:
    """Returns the folder `model`, or else that of the hub's model of this name."""
    if Path(model).is_dir():
        return Path(model)
    hub = import_extra("huggingface_hub", "hub")
    try:
        return Path(hub.snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"]))
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{model} is not a folder, nor a model in the hub's cache ({type(error).__name__}): "
            f"check the name, and run `lossax download {model}` where there is a network."
        ) from None


def load(model: str) -> tuple[Params, Config]:
    """Returns a model's checkpoint, with floating leaves in float32, and its `config.json`."""
    root, params = folder(model), {}
    for file in sorted(root.glob("model*.safetensors")):
        for name, x in safetensors.flax.load_file(file).items():
            params[name] = x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x
    return params, json.loads((root / "config.json").read_text("utf-8"))


def stack(params: Params, prefix: str) -> Params:
    """Joins the leaves `prefix.0.name`, `prefix.1.name` and so on as one leaf `prefix.name`."""
    blocks = [_below(params, f"{prefix}.{i}") for i in range(_depth(params, prefix))]
    others = {name: x for name, x in params.items() if not name.startswith(f"{prefix}.")}
    return others | {f"{prefix}.{name}": jnp.stack([b[name] for b in blocks]) for name in blocks[0]}


def _below(params: Params, prefix: str) -> Params:
    start = f"{prefix}."
    return {name.removeprefix(start): x for name, x in params.items() if name.startswith(start)}


def _depth(params: Params, prefix: str) -> int:
    return len({match[0] for name in _below(params, prefix) if (match := re.match(r"\d+", name))})


def _blocks(
    block: Callable[[Params, jax.Array], jax.Array], params: Params, prefix: str, x: jax.Array
) -> jax.Array:
    if not (depth := _depth(params, prefix)):
        return lax.scan(lambda x, p: (block(p, x), None), x, _below(params, prefix))[0]
    for i in range(depth):
        x = block(_below(params, f"{prefix}.{i}"), x)
    return x


def _add_bias(p: Params, name: str, x: jax.Array) -> jax.Array:
    return x + lax.broadcast_to_rank(p[key], x.ndim) if (key := f"{name}.bias") in p else x


def _linear(p: Params, name: str, x: jax.Array) -> jax.Array:
    return _add_bias(p, name, jnp.einsum("...i,oi->...o", x, p[f"{name}.weight"]))


def _rms_norm(p: Params, name: str, x: jax.Array, eps: float) -> jax.Array:
    x = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
    return _add_bias(p, name, x * lax.broadcast_to_rank(p[f"{name}.weight"], x.ndim))


def _layer_norm(p: Params, name: str, x: jax.Array, eps: float) -> jax.Array:
    return _rms_norm(p, name, x - x.mean(-1, keepdims=True), eps)


def _heads(x: jax.Array, count: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], count, -1)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> jax.Array:
    return lax.collapse(jax.nn.dot_product_attention(q, k, v, is_causal=causal), 2)


def _rotate(x: jax.Array, base: float) -> jax.Array:
    """Rotary positions, pairing each feature with the one half a head further."""
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), base ** (-jnp.arange(half) / half))[None, :, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def llama(params: Params, tokens: jax.Array, config: Config) -> jax.Array:
    """Returns the next token's logits at each of (batch, time). Its blocks are `model.layers`."""
    if config.get("rope_scaling"):
        raise ValueError(
            "This Llama has plain rotary positions, but the model sets `rope_scaling`."
        )
    eps, base = config["rms_norm_eps"], config.get("rope_theta", 1e4)
    queries = config["num_attention_heads"]
    keys: Any = config.get("num_key_value_heads", queries)

    def block(p: Params, x: jax.Array) -> jax.Array:
        h = _rms_norm(p, "input_layernorm", x, eps)
        q, k, v = (
            _heads(_linear(p, f"self_attn.{name}_proj", h), count)
            for name, count in [("q", queries), ("k", keys), ("v", keys)]
        )
        x += _linear(p, "self_attn.o_proj", _attend(_rotate(q, base), _rotate(k, base), v, True))
        h = _rms_norm(p, "post_attention_layernorm", x, eps)
        h = jax.nn.silu(_linear(p, "mlp.gate_proj", h)) * _linear(p, "mlp.up_proj", h)
        return x + _linear(p, "mlp.down_proj", h)

    x = _blocks(block, params, "model.layers", params["model.embed_tokens.weight"][tokens])
    head = "lm_head" if "lm_head.weight" in params else "model.embed_tokens"
    return _linear(params, head, _rms_norm(params, "model.norm", x, eps))


def gpt2(params: Params, tokens: jax.Array, config: Config) -> jax.Array:
    """Like `llama`, with the blocks `transformer.h`. Its kernels have their inputs first."""
    params, eps = _below(params, "transformer") or params, config["layer_norm_epsilon"]
    linear = lambda p, name, x: _add_bias(p, name, x @ p[f"{name}.weight"])

    def block(p: Params, x: jax.Array) -> jax.Array:
        fused = linear(p, "attn.c_attn", _layer_norm(p, "ln_1", x, eps))
        q, k, v = (_heads(part, config["n_head"]) for part in jnp.split(fused, 3, axis=-1))
        x += linear(p, "attn.c_proj", _attend(q, k, v, True))
        h = jax.nn.gelu(linear(p, "mlp.c_fc", _layer_norm(p, "ln_2", x, eps)))
        return x + linear(p, "mlp.c_proj", h)

    x = params["wte.weight"][tokens] + params["wpe.weight"][None, : tokens.shape[1]]
    return _linear(params, "wte", _layer_norm(params, "ln_f", _blocks(block, params, "h", x), eps))


def _convolve(x: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    numbers = "NHWC", "OIHW", "NHWC"
    pads = [(padding, padding)] * 2
    return lax.conv_general_dilated(x, kernel, (stride, stride), pads, dimension_numbers=numbers)


def vit(params: Params, images: jax.Array, config: Config) -> jax.Array:
    """Returns the logits of channels-last images in [-1, 1]. Its blocks are `vit.encoder.layer`."""
    eps, heads = config["layer_norm_eps"], config["num_attention_heads"]

    def block(p: Params, x: jax.Array) -> jax.Array:
        h = _layer_norm(p, "layernorm_before", x, eps)
        q, k, v = (
            _heads(_linear(p, f"attention.attention.{name}", h), heads)
            for name in ("query", "key", "value")
        )
        x += _linear(p, "attention.output.dense", _attend(q, k, v, False))
        h = _linear(p, "intermediate.dense", _layer_norm(p, "layernorm_after", x, eps))
        return x + _linear(p, "output.dense", jax.nn.gelu(h, approximate=False))

    p, name = _below(params, "vit.embeddings"), "patch_embeddings.projection"
    x = _add_bias(p, name, _convolve(images, p[f"{name}.weight"], config["patch_size"], 0))
    token = jnp.broadcast_to(p["cls_token"], (len(x), 1, x.shape[-1]))
    x = jnp.concatenate([token, lax.collapse(x, 1, 3)], axis=1) + p["position_embeddings"]
    x = _blocks(block, params, "vit.encoder.layer", x)
    return _linear(params, "classifier", _layer_norm(params, "vit.layernorm", x[:, 0], eps))


def resnet(params: Params, images: jax.Array) -> jax.Array:
    """Returns ResNet-18's or -34's logits of channels-last images, standardized as for ImageNet.

    Only `layer1` can be stacked, since the first block of each other stage differs in shape.
    """

    def layer(p: Params, conv: str, norm: str, x: jax.Array, stride: int = 1) -> jax.Array:
        kernel = p[f"{conv}.weight"]
        x = _convolve(x, kernel, stride, kernel.shape[-1] // 2)
        mean, variance, scale = (
            p[f"{norm}.{name}"][None, None, None]
            for name in ("running_mean", "running_var", "weight")
        )
        return _add_bias(p, norm, (x - mean) * lax.rsqrt(variance + 1e-5) * scale)

    def block(p: Params, x: jax.Array) -> jax.Array:
        shrinks = "downsample.0.weight" in p
        h = layer(p, "conv2", "bn2", jax.nn.relu(layer(p, "conv1", "bn1", x, 1 + shrinks)))
        return jax.nn.relu(h + (layer(p, "downsample.0", "downsample.1", x, 2) if shrinks else x))

    x = jax.nn.relu(layer(params, "conv1", "bn1", images, 2))
    pads = (0, 0), (1, 1), (1, 1), (0, 0)
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), pads)
    for stage in range(1, 5):
        x = _blocks(block, params, f"layer{stage}", x)
    return _linear(params, "fc", x.mean((1, 2)))
