"""Calibrating and scoring a pretrained language model on a text."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from _lossax.checks import import_extra

from ..errors import UsageError
from . import pretrained
from .pretrained import Params

Apply = Callable[[Params, jax.Array], jax.Array]

_CHARACTERS_PER_TOKEN = 16  # Four times the usual, so that a long text is not tokenized whole.


def tokenize(model: str, text: str, count: int) -> np.ndarray:
    """Returns up to `count` tokens from the start of a text."""
    file = pretrained.folder(model) / "tokenizer.json"
    if not file.is_file():
        raise UsageError(f"{model} has no tokenizer.json: save it with a fast tokenizer.")
    tokenizer = import_extra("tokenizers", "hub").Tokenizer.from_file(str(file)).compile()
    ids = tokenizer.encode(text[: count * _CHARACTERS_PER_TOKEN], add_special_tokens=False).ids
    return np.array(ids[:count], np.int32)


def windows(tokens: np.ndarray, length: int) -> list[np.ndarray]:
    """Cuts tokens into batches of one sequence each, and drops what is left over."""
    return list(tokens[: len(tokens) // length * length].reshape(-1, 1, length))


def next_token_loss(apply: Apply, params: Params, tokens: Any) -> jax.Array:
    """Returns the mean cross-entropy, in nats."""
    logits = apply(params, tokens)[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


class Score(NamedTuple):
    """A changed model beside the original, on held-out text."""

    divergence: float  # KL(original ‖ changed), in nats a token.
    perplexity: float
    original_perplexity: float


@functools.partial(jax.jit, static_argnums=0)
def _log_probabilities(apply: Apply, params: Params, tokens: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(apply(params, tokens)[:, :-1])


@jax.jit
def _compare(original: jax.Array, changed: jax.Array, tokens: jax.Array) -> jax.Array:
    loss = lambda x: -jnp.take_along_axis(x, tokens[:, 1:, None], -1).mean()
    divergence = jnp.sum(jnp.exp(original) * (original - changed), -1).mean()
    return jnp.stack([divergence, loss(changed), loss(original)])


def score(apply: Apply, original: Params, changed: Params, batches: Sequence[np.ndarray]) -> Score:
    """Compares two sets of float parameters on batches of equal size."""
    predict = functools.partial(_log_probabilities, apply)
    rows = [np.array(_compare(predict(original, x), predict(changed, x), x)) for x in batches]
    divergence, *losses = np.mean(rows, 0).tolist()
    return Score(divergence, *np.exp(losses).tolist())
