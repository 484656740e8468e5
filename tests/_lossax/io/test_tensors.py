import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from _lossax.io.tensors import load_tensors, save_tensors, to_device

FORMAT = {"format": "lab_jax", "version": 2}
DTYPES = """bool uint8 int16 int64 uint64 int4 uint2 float16 bfloat16 float32 float64 complex64
complex128 float8_e4m3fn float8_e5m2 float8_e4m3b11fnuz float8_e8m0fnu float4_e2m1fn""".split()  # noqa: SIM905


def round_trip(path, arrays):
    save_tensors(path, arrays, {"note": ["é", 1]}, **FORMAT)
    contents = load_tensors(path, **FORMAT)
    assert contents[1:] == ({"note": ["é", 1]}, 2)
    return contents.arrays


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_layout_comes_back_bit_for_bit(tmp_path, dtype):
    x = np.random.default_rng(0).uniform(0, 3, (3, 4)).astype(dtype)
    arrays = {"whole": x, "turned": x.T, "strided": x[:, ::2], "scalar": x[1, 1], "empty": x[:0]}
    for name, loaded in round_trip(tmp_path / "file", arrays).items():
        for copy in (loaded, np.asarray(to_device(loaded))):
            assert (copy.dtype, copy.shape) == (x.dtype, arrays[name].shape)
            assert copy.tobytes() == arrays[name].tobytes()


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_random_keys_come_back(tmp_path, impl):
    keys = jax.random.split(jax.random.key(3, impl=impl))
    loaded = to_device(round_trip(tmp_path / "file", {"keys": keys})["keys"])
    assert loaded.dtype == keys.dtype
    assert (loaded == keys).all()


def test_big_endian_numbers_keep_their_values(tmp_path):
    assert round_trip(tmp_path / "file", {"x": np.array([1.5], ">f4")})["x"].tolist() == [1.5]


def test_other_tools_can_read_the_file(tmp_path):
    round_trip(tmp_path / "file", {"x": jnp.arange(3.0)})
    assert safetensors.numpy.load_file(tmp_path / "file")["x"].tolist() == [0, 1, 2]


def test_a_url_works(bucket):
    assert round_trip("gs://b/model", {"x": np.arange(3)})["x"].tolist() == [0, 1, 2]
    with pytest.raises(FileNotFoundError, match="gs://b/other"):
        load_tensors("gs://b/other", **FORMAT)


@pytest.mark.parametrize("arrays", [{"x": "text"}, {"x": len}, {"x": 2**70}, {"__metadata__": 1}])
def test_what_cannot_come_back_is_refused_by_name(tmp_path, arrays):
    with pytest.raises((TypeError, ValueError), match=f" {next(iter(arrays))} "):
        save_tensors(tmp_path / "file", arrays, None, **FORMAT)
    assert not list(tmp_path.iterdir())


def test_every_damaged_byte_and_every_truncation_is_refused(tmp_path):
    path = tmp_path / "file"
    round_trip(path, {"a": np.ones((2, 3), "f4"), "b": np.ones(1, "c8")})
    good = path.read_bytes()
    flips = [good[:i] + bytes([good[i] ^ 1]) + good[i + 1 :] for i in range(len(good))]
    edits = [good.replace(*pair) for pair in [(b"F32", b"I32"), (b"[2,3]", b"[3,2]")]]
    for bad in [*flips, *edits, *(good[:i] for i in range(0, len(good), 7))]:
        path.write_bytes(bad)
        with pytest.raises(ValueError, match=path.name):
            load_tensors(path, **FORMAT)


def test_another_format_or_a_later_version_is_named(tmp_path):
    save_tensors(tmp_path / "file", {}, None, format="rbm_jax", version=3)
    with pytest.raises(ValueError, match=r"not one from `lab_jax\.save`"):
        load_tensors(tmp_path / "file", **FORMAT)
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        load_tensors(tmp_path / "file", format="rbm_jax", version=2)
