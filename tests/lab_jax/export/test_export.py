import json
import zlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors
import safetensors.numpy

import lab_jax
from tests.lab_jax import helpers
from tests.lab_jax.helpers import RULES, assert_same_bits, normal


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.safetensors"


@pytest.fixture(scope="module")
def small():
    return helpers.train(
        lab_jax.lab(0.1), {"layer": {"kernel": normal(3, 5), "bias": normal(5)}}, 2
    )


def payload_size(path):
    content = path.read_bytes()
    return len(content) - 8 - int.from_bytes(content[:8], "little")


def test_a_binary_kernel_takes_one_bit_a_weight(path):
    params, state = helpers.start(lab_jax.lab(0.1), {"kernel": normal(1024, 1024)})
    lab_jax.save(path, lab_jax.pack(params, state))
    assert payload_size(path) == lab_jax.summary(params, state).packed_bytes == 131_072 + 4
    assert path.stat().st_size < 131_072 + 512
    assert_same_bits(lab_jax.unpack(lab_jax.load(path)), params)


@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        (lab_jax.binary(), (3, 5)),
        (lab_jax.binary(), ()),
        (lab_jax.binary(groups={0: 7}), (35,)),
        (lab_jax.twn(per_channel=True), (3, 3, 1, 8)),
        (RULES["two_scales"](groups={0: 2}), (66, 3)),
        (lab_jax.multibit(5), (33, 4)),
        (lab_jax.multibit(7, zero_point=True, scale_dtype="float16"), (48, 3)),
        (lab_jax.multibit(4, "normal"), (3, 3, 20, 2)),
        (lab_jax.multibit(6, "log"), (33, 4)),
    ],
)
def test_any_shape_and_rule_reloads_bit_for_bit_at_the_reported_size(rule, shape, path):
    params, state = helpers.start(lab_jax.lab(0.1, quantizer=rule, mask=True), normal(*shape))
    lab_jax.save(path, lab_jax.pack(params, state))
    assert_same_bits(lab_jax.unpack(lab_jax.load(path)), params)
    assert payload_size(path) == lab_jax.summary(params, state).packed_bytes


def test_the_file_is_laid_out_as_documented(path):
    w = np.float32([[1, -1, -1], [1, 1, -1], [-1, -1, 1]]) / 2
    lab_jax.save(path, lab_jax.pack(*lab_jax.init(lab_jax.lab(0.1), {"w": w})))
    with safetensors.safe_open(path, "numpy") as file:
        assert file.get_tensor("w:bits").tolist() == [[0b00011001, 0b1]]
        assert file.get_tensor("w:scale").tolist() == [[0.5]]
        metadata = file.metadata()
    assert (metadata["format"], metadata["version"]) == ("lab_jax", "2")
    entry = {"path": ["w"], "shape": [3, 3], "dtype": "float32", "alphabet": [-1, 1]}
    assert json.loads(metadata["header"]) == [entry | {"block": [3, 3], "axes": [[], [0], [1]]}]


def test_other_leaves_and_the_structure_survive(small, path):
    others = [
        np.float64([0.1]),
        np.int64(2**40),
        jnp.array([True]),
        normal(3, 2).T,
        np.zeros(0, "f4"),
    ]
    packed = (lab_jax.pack(*small), others, None, jax.random.key(3))
    lab_jax.save(path, packed)
    loaded = lab_jax.load(path, like=packed)
    assert_same_bits(loaded[:3], packed[:3])
    assert loaded[3] == packed[3]
    assert lab_jax.load(path)["1"]["1"] == 2**40


def test_params_off_the_grid_are_refused(small):
    params, state = small
    tx = optax.chain(lab_jax.lab(0.1), optax.scale(0.5))
    with pytest.raises(ValueError, match=r"layer/kernel is not on its grid.*follows ours"):
        lab_jax.pack(*helpers.train(tx, params, 2))
    averaged = optax.incremental_update(params, helpers.train(lab_jax.lab(1.0), params, 2)[0], 0.5)
    with pytest.raises(ValueError, match="averaging"):
        lab_jax.pack(averaged, state)
    with pytest.raises(ValueError, match="diverged"):
        lab_jax.pack(optax.tree.scale(np.nan, params), state)


def rewrite_metadata(path, **changes):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata() | changes
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()), path, metadata)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.write_bytes(p.read_bytes()[:-1]), "truncated"),
        (lambda p: p.write_bytes(p.read_bytes()[:30]), "truncated"),
        (lambda p: p.write_bytes(b""), "truncated"),
        (lambda p: p.write_text("some other kind of file"), "not a safetensors file"),
        (lambda p: safetensors.numpy.save_file({"w": normal(2)}, p), "not one from `lab_jax.save`"),
        (lambda p: rewrite_metadata(p, version="3"), "version 3.*upgrade"),
        (lambda p: rewrite_metadata(p, header="[]"), "damaged"),
        (lambda p: p.write_bytes(p.read_bytes()[:-2] + b"\xff\xff"), "damaged"),
    ],
)
def test_bad_files_are_refused_by_name(small, path, spoil, message):
    lab_jax.save(path, lab_jax.pack(*small))
    spoil(path)
    with pytest.raises(ValueError, match=f"net.safetensors.*{message}"):
        lab_jax.load(path)


def test_a_missing_file_and_another_model_are_refused(small, path):
    with pytest.raises(FileNotFoundError, match=r"net\.safetensors"):
        lab_jax.load(path)
    lab_jax.save(path, lab_jax.pack(*small))
    other = {"layer": {"kernel": jax.ShapeDtypeStruct((5, 3), "f4"), "bias": normal(5)}}
    with pytest.raises(ValueError, match=r"layer/kernel is of shape \(3, 5\).*\(5, 3\)"):
        lab_jax.load(path, like=other)


def test_a_refused_save_keeps_the_old_file(small, path):
    packed = lab_jax.pack(*small)
    lab_jax.save(path, packed)
    before = path.read_bytes()
    for tree, message in [
        (small[0], "no packed leaf"),
        (packed | {"name": "net"}, "name is a str"),
        (packed | {"layer/bias": 1.0}, "both named layer/bias"),
        (packed | {"layer/kernel": 1.0}, "both named layer/kernel"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            lab_jax.save(path, tree)
    assert path.read_bytes() == before


class Head(NamedTuple):
    bias: np.ndarray
    value: np.ndarray


def write_version_one(path, tensors, paths):
    listing = json.dumps([{"path": each} for each in paths])
    checksum = zlib.crc32(listing.encode() + b"".join(x.tobytes() for x in tensors.values()))
    metadata = {"format": "lab_jax", "version": "1", "leaves": listing}
    safetensors.numpy.save_file(tensors, path, metadata | {"checksum": f"{checksum:08x}"})


def test_a_field_called_value_comes_back_from_version_one_which_dropped_its_name(path):
    head = Head(normal(2), normal(2, 2))
    write_version_one(path, {"a": head.value, "a/bias": head.bias}, [["a", "bias"], ["a"]])
    assert_same_bits(lab_jax.load(path, like={"a": head}), {"a": head})
    assert_same_bits(lab_jax.load(path), {"a": head._asdict()})
    write_version_one(path, {"a": head.value, "a/biar": head.bias}, [["a", "bias"], ["a"]])
    with pytest.raises(ValueError, match="damaged at the tensor a/bias"):
        lab_jax.load(path)
