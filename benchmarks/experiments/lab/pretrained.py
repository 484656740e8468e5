"""Pretrained language models at 8 to 1 bits: `quantize` beside nearest rounding and GPTQ."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

import lab_jax

from ...errors import UsageError
from ...harness.run import Run
from ...models import language, pretrained
from . import _gptq

METHODS = ("nearest", "GPTQ", "quantize")
RULES = {str(bits): lab_jax.multibit(bits, block_size=32) for bits in (8, 4, 3, 2, 1)}
RULES["1.58"] = lab_jax.ternary(block_size=32)
_FAMILIES = {
    "llama": (pretrained.llama, "model.layers"),
    "gpt2": (pretrained.gpt2, "transformer.h"),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    models: tuple[str, ...] = (pretrained.SMOLLM2, pretrained.GPT2)  # "random" needs no download.
    dataset: str = "war_and_peace"  # The start of its training split calibrates; the test scores.
    bits: tuple[str, ...] = ("8", "4", "3", "2", "1.58", "1")
    methods: tuple[str, ...] = METHODS
    calibration_tokens: int = 65_536
    test_tokens: int = 16_384
    length: int = 256
    moment_bytes: int = 2**31


SCALES = {
    "smoke": Settings(("random",), "python_docs", ("2",), METHODS, 64, 32, 32),
    "small": Settings(bits=("4", "3"), calibration_tokens=4096, test_tokens=2048),
    "paper": Settings(),
}


def random_llama(vocabulary: int, width: int = 32) -> tuple[pretrained.Params, pretrained.Config]:
    """Returns an untrained Llama of one block, with two heads that share their keys."""
    random = np.random.default_rng(0)
    outputs = {"self_attn.q": width, "self_attn.k": width // 2, "self_attn.v": width // 2}
    outputs |= dict.fromkeys(["self_attn.o", "mlp.gate", "mlp.up", "mlp.down"], width)
    shapes = {f"model.layers.0.{name}_proj.weight": (n, width) for name, n in outputs.items()}
    shapes["model.embed_tokens.weight"] = vocabulary, width
    params = {name: random.normal(0, 2 / width**0.5, shape) for name, shape in shapes.items()}
    for name in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        params[f"model.{name}.weight"] = random.uniform(0.5, 1.5, width)
    config = {"model_type": "llama", "hidden_size": width, "intermediate_size": width}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"rms_norm_eps": 1e-5, "max_position_embeddings": 512}
    return {name: jnp.asarray(x, jnp.float32) for name, x in params.items()}, config


def trace(run: Run, settings: Settings) -> None:
    for chosen, known in [(settings.bits, [*RULES]), (settings.methods, METHODS)]:
        if not chosen or not set(chosen) <= set(known):
            raise UsageError(f"Cannot run {chosen}: choose some of {', '.join(known)}.")
    if not 1 < settings.length <= min(settings.calibration_tokens, settings.test_tokens):
        raise UsageError("`length` must be at least 2, and at most each number of tokens.")


def _rows(run: Run, model: str, settings: Settings) -> list[dict[str, Any]]:
    text = run.text(settings.dataset)
    flat, config = (
        random_llama(len(text.vocabulary)) if model == "random" else pretrained.load(model)
    )
    if config.get("model_type") not in _FAMILIES:
        raise UsageError(
            f"{model} is a {config.get('model_type')} model: choose a llama or a gpt2."
        )
    network, blocks = _FAMILIES[config["model_type"]]
    blocks = blocks if any(name.startswith(blocks) for name in flat) else "h"
    apply = functools.partial(network, config=config)
    loss = functools.partial(language.next_token_loss, apply)
    stacked = pretrained.stack(flat, blocks)

    def batches(symbols: np.ndarray, count: int) -> list[np.ndarray]:
        if model != "random":
            symbols = language.tokenize(model, "".join(text.vocabulary[i] for i in symbols), count)
        if len(symbols) < count:
            raise UsageError(
                f"A split of {settings.dataset} has under {count} tokens: ask for fewer."
            )
        return language.windows(symbols[:count], settings.length)

    calibration = batches(text.train, settings.calibration_tokens)
    test = batches(text.test, settings.test_tokens)

    def quantized(method: str, rule: lab_jax.Quantizer) -> pretrained.Params:
        if method == "quantize":
            options: dict[str, Any] = {
                "batches": calibration,
                "moment_bytes": settings.moment_bytes,
            }
            return lab_jax.unpack(lab_jax.quantize(stacked, rule, loss_fn=loss, **options))
        nearest = lab_jax.quantize(flat, rule, value_fn=lambda p: loss(p, test[0]))
        if method == "GPTQ":
            nearest = _gptq.gptq(apply, flat, nearest, np.concatenate(calibration))
        return pretrained.stack(lab_jax.unpack(nearest), blocks)

    rows = []
    for bits in settings.bits:
        for method in settings.methods:
            compute = lambda _, m=method, b=bits: language.score(
                apply, stacked, quantized(m, RULES[b]), test
            )._asdict()
            score = run.arm(f"{model}, {bits} bits, {method}", compute)
            figures = {"KL divergence": score["divergence"], "perplexity": score["perplexity"]}
            rows.append(
                {"bits": bits, "method": method} | figures | {"float": score["original_perplexity"]}
            )
    return rows


def main(run: Run, settings: Settings) -> None:
    trace(run, settings)
    for model in settings.models:
        title = f"{model}: blocks of 32, {settings.calibration_tokens:,} calibration tokens"
        run.report.table(title, _rows(run, model, settings))
