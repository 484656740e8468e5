"""A packed Llama as a GGUF file, which llama.cpp runs. No weight is rounded a second time."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import lab_jax
from _lossax.checks import import_extra

from ..errors import UsageError
from .pretrained import Config

LAYERS = "model.layers"


class Type(NamedTuple):
    """A GGUF type: blocks of so many weights along a row, each with a float16 scale."""

    block_size: int
    grid: Callable[..., lab_jax.Quantizer]

    def rule(self) -> lab_jax.Quantizer:
        return self.grid(block_size=self.block_size, scale_dtype="float16")


TYPES = {
    "Q8_0": Type(32, functools.partial(lab_jax.multibit, 8, symmetric=True)),
    "Q4_0": Type(32, functools.partial(lab_jax.multibit, 4)),
    "Q4_1": Type(32, functools.partial(lab_jax.multibit, 4, zero_point=True)),
    "TQ2_0": Type(256, lab_jax.ternary),
    "TQ1_0": Type(256, lab_jax.ternary),
    "Q1_0": Type(128, lab_jax.binary),
}


def type_of(name: str, kind: str) -> str:
    """Returns a matrix's type in a file of `kind`. The vocabulary's tables keep 8 bits."""
    return kind if name.startswith(LAYERS) else "Q8_0"


def to_blocks(packed: lab_jax.PackedArray, kind: str) -> np.ndarray:
    """Returns the bytes of each row, for an array whose last axis has the inputs."""
    gguf = import_extra("gguf", "hub")
    if kind.startswith("TQ"):  # Their scale is the largest magnitude, which ours is too.
        return gguf.quantize(np.asarray(lab_jax.unpack(packed)), gguf.GGMLQuantizationType[kind])
    codes = np.asarray(packed.codes(np.int8)).reshape(*packed.scale.shape, -1)
    if kind == "Q8_0":
        body = codes.view(np.uint8)
    elif kind == "Q1_0":
        body = np.packbits(codes > 0, -1, bitorder="little")
    else:  # Byte j holds the weights j and j + 16.
        low, high = np.split((codes - packed.alphabet[0]).astype(np.uint8), 2, -1)
        body = low | high << 4
    scales = (x for x in (packed.scale, packed.offset) if x is not None)
    heads = [np.ascontiguousarray(x, "<f2")[..., None].view(np.uint8) for x in scales]
    return np.concatenate([*heads, body], -1).reshape(*packed.shape[:-1], -1)


class Vocabulary(NamedTuple):
    """What llama.cpp needs of a byte-level BPE tokenizer."""

    splitting: str  # llama.cpp's name for the way text is split before merging.
    tokens: dict[int, str]
    added: dict[int, bool]  # Whether each added token is special.
    merges: list[str]
    adds_start: bool
    chat_template: str | None


def read_vocabulary(folder: Path) -> Vocabulary:
    """Reads `tokenizer.json`, and refuses one whose splitting llama.cpp has no name for here."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    model, splitter = tokenizer["model"], tokenizer.get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers", [splitter])
    kinds = [step.get("type") for step in steps]
    splitting = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}.get(tuple(kinds))
    if kinds == ["Split", "ByteLevel"] and r"\p{N}{1,3}" in steps[0]["pattern"].get("Regex", ""):
        splitting = "llama-bpe"
    if model.get("type") != "BPE" or splitting is None:
        raise UsageError(
            f"The tokenizer in {folder} is {model.get('type')} after {kinds}. Only the byte-level "
            "BPE of GPT-2, SmolLM and Llama 3 can be written."
        )
    added = tokenizer.get("added_tokens", [])
    tokens = {i: token for token, i in model["vocab"].items()} | {
        x["id"]: x["content"] for x in added
    }
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    adds_start = "SpecialToken" in json.dumps(tokenizer.get("post_processor"))
    settings = folder / "tokenizer_config.json"
    template = (
        json.loads(settings.read_text("utf-8")).get("chat_template") if settings.is_file() else None
    )
    special = {x["id"]: x["special"] for x in added}
    return Vocabulary(splitting, tokens, special, merges, adds_start, template)


def _describe(writer: Any, config: Config, vocabulary: Vocabulary, rows: int) -> None:
    gguf = import_extra("gguf", "hub")
    heads = config["num_attention_heads"]
    width = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(config.get("rope_theta", 1e4))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(rows)

    def kind(i: int) -> int:
        if i in vocabulary.added:
            return gguf.TokenType.CONTROL if vocabulary.added[i] else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.NORMAL if i in vocabulary.tokens else gguf.TokenType.UNUSED

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(vocabulary.splitting)
    writer.add_token_list([vocabulary.tokens.get(i, f"[PAD{i}]") for i in range(rows)])
    writer.add_token_types([kind(i) for i in range(rows)])
    writer.add_token_merges(vocabulary.merges)
    writer.add_add_bos_token(vocabulary.adds_start)
    for name in ("bos", "eos"):
        if (ids := config.get(f"{name}_token_id")) is not None:
            getattr(writer, f"add_{name}_token_id")(int(np.ravel(ids)[0]))
    if vocabulary.chat_template:
        writer.add_chat_template(vocabulary.chat_template)


def _interleave(rows: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates neighbouring features, and the checkpoint those half a head apart."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def write(
    path: Path, params: dict[str, Any], config: Config, vocabulary: Vocabulary, kind: str
) -> None:
    """Writes parameters whose blocks are stacked. Leaves that are not packed become float32."""
    gguf = import_extra("gguf", "hub")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _describe(writer, config, vocabulary, params["model.embed_tokens.weight"].shape[0])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    queries = config["num_attention_heads"]
    rotated = {"q_proj": queries, "k_proj": config.get("num_key_value_heads", queries)}
    for name, leaf in params.items():
        own = type_of(name, kind) if isinstance(leaf, lab_jax.PackedArray) else None
        data = to_blocks(leaf, own) if own else np.asarray(leaf, np.float32)
        layers = {name: data}
        if name.startswith(LAYERS):
            layers = {name.replace(LAYERS, f"{LAYERS}.{i}"): x for i, x in enumerate(data)}
        heads = rotated.get(name.split(".")[-2])
        for full_name, x in layers.items():
            writer.add_tensor(
                names.get_name(full_name, (".weight", ".bias")),
                _interleave(x, heads) if heads else x,
                raw_dtype=gguf.GGMLQuantizationType[own] if own else None,
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
