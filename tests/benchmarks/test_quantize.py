"""`lossax quantize`, its GGUF files as the `gguf` package and llama.cpp read them, and GPTQ."""

import functools
import json
import re
import shutil
import subprocess

import gguf
import jax
import numpy as np
import pytest
import safetensors.flax

import lab_jax
from benchmarks.errors import UsageError
from benchmarks.experiments.lab import _gptq
from benchmarks.experiments.lab.pretrained import random_llama
from benchmarks.models import gguf_file, language, pretrained
from benchmarks.quantize import run_quantize

TEXT = "".join(np.random.default_rng(0).choice(list("abcdefgh   "), 400))
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp")


def save_model(folder, width, **changes):
    """Writes a random Llama whose tokens are single bytes, and one merge."""
    symbols = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]), "ab"]
    params, config = random_llama(len(symbols), width)
    safetensors.flax.save_file(params, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes))
    split = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": {x: i for i, x in enumerate(symbols)}, "merges": ["a b"]}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": split, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "text.txt").write_text(TEXT)
    return pretrained.stack(params, gguf_file.LAYERS), config


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "TQ2_0", "TQ1_0"])
def test_the_gguf_package_reads_back_our_very_weights(kind):
    w = np.random.default_rng(0).normal(size=(4, 256)) * [[1], [1e-3], [1e-6], [0]]
    (packed,) = lab_jax.quantize({"a.weight": np.float32(w)}, gguf_file.TYPES[kind].rule()).values()
    back = gguf.dequantize(gguf_file.to_blocks(packed, kind), gguf.GGMLQuantizationType[kind])
    np.testing.assert_array_equal(back, lab_jax.unpack(packed))


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["Q4_0", "Q1_0"])
def test_llama_cpp_predicts_what_we_do(kind, tmp_path):
    params, config = save_model(tmp_path, 128)
    rule, kernels = gguf_file.TYPES[kind].rule(), {name: "_proj" in name for name in params}
    packed, path = lab_jax.quantize(params, rule, mask=kernels), tmp_path / "model.gguf"
    gguf_file.write(path, packed, config, gguf_file.read_vocabulary(tmp_path), kind)
    options = ["-m", path, "-f", tmp_path / "text.txt", "-c", "128", "-b", "128", "-t", "1"]
    # Its printed figures can be lost when it exits, so read the predictions that it saves.
    command = ["llama-perplexity", *options, "--chunks", "1", "--save-all-logits", tmp_path / "out"]
    subprocess.run(command, capture_output=True, check=True, timeout=120)
    saved = (tmp_path / "out").read_bytes()
    tokens = language.tokenize(str(tmp_path), TEXT, 128)
    np.testing.assert_array_equal(np.frombuffer(saved, np.int32, 128, offset=20), tokens)
    rows = np.frombuffer(saved, np.uint16, offset=20 + 4 * 128).reshape(63, -1)
    scale, least = rows[:, :4].copy().view(np.float32).T[..., None]
    apply = lab_jax.with_packed(functools.partial(pretrained.llama, config=config))
    ours = np.asarray(jax.nn.log_softmax(jax.jit(apply)(packed, tokens[None])[0, 64:-1]))
    theirs = scale * rows[:, 4 : 4 + ours.shape[1]] + least
    # Their KL divergence is not 0, since llama.cpp rounds activations to 8 bits.
    assert abs(np.sum(np.exp(ours) * (ours - theirs), 1).mean()) < 0.01


@pytest.mark.slow
def test_the_command_writes_a_file_and_reports_on_it(tmp_path):
    save_model(tmp_path, 32)
    out = tmp_path / "new" / "model.gguf"
    report = run_quantize(str(tmp_path), "Q4_0", tmp_path / "text.txt", out, 256)
    assert 0 < float(re.search(r"64 held-out tokens: KL divergence ([\d.]+)", report)[1]) < 0.5
    types = {x.name: x.tensor_type.name for x in gguf.GGUFReader(out).tensors}
    assert (types["token_embd.weight"], types["blk.0.attn_q.weight"]) == ("Q8_0", "Q4_0")
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize(
    ("changes", "kind", "tokens", "message"),
    [
        ({"model_type": "gpt2"}, "Q4_0", 64, "is a gpt2 model"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "Q4_0", 64, "llama3 rotary"),
        ({}, "Q4_K", 64, "Unknown --type"),
        ({}, "TQ2_0", 64, "Types that fit: Q8_0, Q4_0, Q4_1"),
        ({}, "Q4_0", 4096, "lower --tokens"),
    ],
)
def test_what_cannot_be_written_is_refused_before_the_work(
    changes, kind, tokens, message, tmp_path
):
    save_model(tmp_path, 32, **changes)
    with pytest.raises(UsageError, match=message):
        run_quantize(str(tmp_path), kind, tmp_path / "text.txt", tmp_path / "out.gguf", tokens)
    assert not (tmp_path / "out.gguf").exists()


def test_the_gptq_peer_equals_optimal_brain_quantization_in_activation_order():
    random = np.random.default_rng(0)
    w, x = random.normal(size=(40, 3)), random.normal(size=(99, 40)) @ random.normal(size=(40, 40))
    hessian = x.T @ x
    q = _gptq.round_matrix(w, hessian, np.full(w.shape, 0.5), tuple(range(-4, 4)))
    damped = hessian + 0.01 * np.diag(hessian).mean() * np.eye(40)
    order = np.argsort(-np.diag(hessian))
    for count, row in enumerate(order):
        done, rest = order[:count], order[count:]
        pull = damped[np.ix_(rest, done)] @ (w - q)[done]
        best = w[row] + np.linalg.solve(damped[np.ix_(rest, rest)], pull)[0]
        np.testing.assert_array_equal(q[row], np.clip(np.round(best / 0.5), -4, 3) * 0.5)
