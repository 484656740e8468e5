"""Models as safetensors files, with their architecture in the header."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from _lossax.io.files import PathLike
from _lossax.io.tensors import load_tensors, save_tensors, to_device
from rbm_jax._src.model.base import Layer, params_of
from rbm_jax._src.model.layers import RBM, ConvRBM
from rbm_jax._src.model.stack import Model, Stack, layers_of
from rbm_jax._src.model.units import Bernoulli, Categorical, Gaussian, Multinary, Unit

FORMAT_VERSION = 2

_UNITS = {kind.__name__: kind for kind in (Bernoulli, Multinary, Gaussian, Categorical)}
_LAYERS = {kind.__name__: kind for kind in (RBM, ConvRBM)}
_SIZES = {
    RBM: ("n_visible", "n_hidden"),
    ConvRBM: ("visible_shape", "features", "kernel_size", "strides", "padding"),
}


def save(path: PathLike, model: Model) -> None:
    """Writes a layer or a stack to one safetensors file with a checksum, atomically."""
    layers = layers_of(model)
    for layer in layers:
        if {type(layer), type(layer.visible), type(layer.hidden)} - {*_SIZES, *_UNITS.values()}:
            raise TypeError(
                "`model` holds a subclass, which `load` could not rebuild. Store "
                "`nnx.state(model)` with Orbax instead."
            )
    header = {
        "layers": [describe(layer) for layer in layers],
        "coupling": model.coupling if isinstance(model, Stack) else None,
    }
    save_tensors(path, _named_params(layers), header, format="rbm_jax", version=FORMAT_VERSION)


def load(path: PathLike) -> Model:
    """Reads what `save` wrote. It runs no code from the file.

    Raises:
        ValueError: If the file is damaged, is of another kind, comes from a newer release, or holds
            float64 parameters while JAX would round them.
    """
    arrays, header, version = load_tensors(path, format="rbm_jax", version=FORMAT_VERSION)
    arrays = {name: to_device(array) for name, array in arrays.items()}
    if not all(isinstance(array, jax.Array) for array in arrays.values()):
        raise ValueError(
            f"{path} holds float64 parameters, which JAX would round. Load it under "
            "`jax.enable_x64(True)`."
        )
    try:
        if version == 1 and header["version"] != 1:
            raise ValueError(f"its format version is {header['version']}; upgrade lossax")
        # Built from shapes alone, so that a wrong header cannot claim any memory.
        layers = [nnx.eval_shape(lambda s=spec: _build(**s)) for spec in header["layers"]]
        shapes = lambda tree: {name: leaf.shape for name, leaf in tree.items()}
        if shapes(arrays) != shapes(_named_params(layers)):
            raise ValueError("its arrays do not match its header")
        for index, layer in enumerate(layers):
            nnx.update(layer, {name: arrays[f"{index}/{name}"] for name in params_of(layer)})
        coupling = header["coupling"]
        return layers[0] if coupling is None else Stack(*layers, coupling=coupling)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a readable file from `rbm_jax.save`: {error!r}") from None


def describe(layer: Layer) -> dict[str, Any]:
    """The arguments that build a layer, as JSON data."""
    sizes = next((names for kind, names in _SIZES.items() if isinstance(layer, kind)), ())
    return {
        "kind": type(layer).__name__,
        **{name: getattr(layer, name) for name in sizes},
        "visible": _describe_unit(layer.visible),
        "hidden": _describe_unit(layer.hidden),
        "dtype": None if layer.dtype is None else layer.dtype.name,
    }


def _describe_unit(unit: Unit) -> dict[str, Any]:
    fields: Any = dataclasses.fields(unit) if dataclasses.is_dataclass(unit) else ()
    return {"kind": type(unit).__name__} | {f.name: getattr(unit, f.name) for f in fields if f.init}


def _build(kind: str, visible: dict[str, Any], hidden: dict[str, Any], **sizes: Any) -> Layer:
    unit = lambda kind, **fields: _UNITS[kind](**fields)
    return _LAYERS[kind](**sizes, visible=unit(**visible), hidden=unit(**hidden), rngs=nnx.Rngs(0))


def _named_params(layers: Any) -> dict[str, jax.Array]:
    return {
        f"{index}/{name}": array
        for index, layer in enumerate(layers)
        for name, array in params_of(layer).items()
    }
