"""`lossax quantize`: from a pretrained Llama to a GGUF file."""

import functools
import json
import tempfile
from pathlib import Path

import lab_jax
from _lossax.checks import import_extra

from .errors import UsageError
from .models import gguf_file, language, pretrained
from .models.gguf_file import LAYERS, TYPES
from .models.pretrained import Config

_WINDOW = 256  # Tokens in a batch. Its activations then take about as much memory as SmolLM2.


def _read_config(model: str, kind: str) -> Config:
    """Returns the model's settings, if it can be written as this type."""
    if kind not in TYPES:
        raise UsageError(f"Unknown --type {kind!r}: choose one of {', '.join(TYPES)}.")
    file = pretrained.folder(model) / "config.json"
    if not file.is_file():
        raise UsageError(f"{model} has no config.json: pass a model as Transformers saves it.")
    config = json.loads(file.read_text("utf-8"))
    if config.get("model_type") != "llama":
        raise UsageError(
            f"{model} is a {config.get('model_type')} model, and only llama is written as GGUF. "
            "`lab_jax.quantize` takes any model."
        )
    rotation = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rotation_type = rotation.get("rope_type", rotation.get("type", "default"))
    if rotation_type != "default" or config.get("hidden_act", "silu") != "silu":
        raise UsageError(
            f"{model} has {rotation_type} rotary positions and {config.get('hidden_act')} units. "
            "Only the default ones and silu are supported."
        )
    widths = config["hidden_size"], config["intermediate_size"]
    fitting = [name for name, each in TYPES.items() if not any(n % each.block_size for n in widths)]
    if kind not in fitting:
        raise UsageError(
            f"{kind} needs widths that are multiples of {TYPES[kind].block_size}, and {model} has "
            f"{widths}. Types that fit: {', '.join(fitting) or 'none'}."
        )
    base = rotation.get("rope_theta", config.get("rope_theta", 1e4))
    return config | {"rope_scaling": None, "rope_theta": base}


def run_quantize(model: str, kind: str, text: Path, out: Path, tokens: int) -> str:
    """Writes the file, and returns a report. A quarter as many tokens again are held out."""
    import_extra("gguf", "hub")
    config, held = _read_config(model, kind), max(tokens // 4, 2)
    try:
        ids = language.tokenize(model, text.read_text("utf-8-sig"), tokens + held)
    except UnicodeDecodeError as error:
        raise UsageError(f"{text} is not UTF-8 ({error}): save it in that encoding.") from None
    if len(ids) < tokens + held:
        raise UsageError(
            f"{text} has {len(ids)} tokens, and {tokens + held} are needed: pass a longer text, or "
            "lower --tokens."
        )
    vocabulary = gguf_file.read_vocabulary(pretrained.folder(model))
    if out.is_dir():
        raise UsageError(f"--out must name a file, and {out} is a folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    # Made first, so that a folder that cannot be written fails before the work.
    with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
        params = {k: x for k, x in pretrained.load(model)[0].items() if "rotary_emb" not in k}
        if not params:
            raise UsageError(f"{model} has no model*.safetensors file: save it in that format.")
        params = pretrained.stack(params, LAYERS)  # One block then compiles, rather than each.
        apply = functools.partial(pretrained.llama, config=config)
        calibration, held_out = (
            language.windows(part, min(_WINDOW, len(part))) for part in (ids[:tokens], ids[tokens:])
        )
        loss = functools.partial(language.next_token_loss, apply)
        packed = lab_jax.quantize(
            params,
            {name: TYPES[gguf_file.type_of(name, kind)].rule() for name in params},
            loss_fn=loss,
            batches=calibration,
            mask=lab_jax.default_mask(params, lambda p: loss(p, held_out[0]), embeddings=True),
        )
        gguf_file.write(draft := Path(scratch, out.name), packed, config, vocabulary, kind)
        draft.replace(out)
    score = language.score(apply, params, lab_jax.unpack(packed), held_out)
    size, weights = out.stat().st_size, sum(x.size for x in params.values())
    return (
        f"Wrote {out}: {size / 1e6:.1f} MB, {8 * size / weights:.2f} bits a weight.\n"
        f"On {sum(x.size for x in held_out)} held-out tokens: KL divergence {score.divergence:.4f} "
        f"nats a token, perplexity {score.perplexity:.2f} (float: {score.original_perplexity:.2f})."
    )
