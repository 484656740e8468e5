"""Says in words how each leaf is treated, and why."""

import warnings
from typing import NamedTuple

from _lossax.model import Role, natural_layout, products
from kbfgs_jax._src.statistics.layers import Layer
from kbfgs_jax._src.statistics.network import Network

_KINDS = {
    products.Dense: "dense",
    products.Convolution: "convolution",
    products.Lookup: "embedding",
}
_REMEDY = "pass `layouts=find_layouts(value_fn, params)`"


class Fallback(NamedTuple):
    """Why a leaf has no factors."""

    reason: str
    surprising: bool  # It looks like a kernel, so the user would expect it to have them.


def layer_summary(network: Network, layer: Layer) -> str:
    """Names a layer's kind, and whatever is unusual about its uses."""
    calls = [index.call for index in layer.indices]
    stack, inputs, outputs = layer.sizes
    kinds = " and ".join(dict.fromkeys(_KINDS[type(call.product)] for call in calls))
    notes = [f"{kinds}, {f'{stack} of ' * (stack > 1)}{inputs} → {outputs}"]
    if any(call.loops for call in calls):
        notes.append("in a scan")
    if len(calls) > 1:
        notes.append(f"{len(calls)} uses")
    shape = network.shapes[layer.kernel]
    finest = natural_layout(network.trace.uses[layer.kernel], shape)
    if finest is not None and (count := finest.sizes(shape)[0]) > stack:
        notes.append(f"its {count} groups fall back to shared factors; for their own, {_REMEDY}")
    if readers := network.trace.readers[layer.kernel]:
        notes.append(f"also read by {', '.join(sorted(readers))}")
    return ", ".join(notes)


def fallback(network: Network, leaf: int) -> Fallback:
    """Explains a leaf that is in no layer."""
    trace, shape = network.trace, network.shapes[leaf]
    uses, readers = trace.uses[leaf], ", ".join(sorted(trace.readers[leaf]))
    if not network.selected[leaf]:
        return Fallback("left out by `mask`", False)
    if not (uses or readers or leaf in trace.hidden):
        return Fallback("the loss has no gradient by it", False)
    if len(shape) < 2 or not (
        uses or network.options[leaf] or "dot_general" in trace.readers[leaf]
    ):
        return Fallback("neither a kernel nor the bias of one", False)
    if leaf in trace.hidden:
        return Fallback(f"it enters {trace.hidden[leaf]}, where its uses cannot be followed", True)
    if not uses:
        named = network.roles[leaf] == Role.KERNEL and "dot_general" not in trace.readers[leaf]
        return Fallback(f"no layer uses it as it is; it is read by {readers}", named)
    if (layout := natural_layout(uses, shape)) is None:
        return Fallback("its uses disagree on its input and output axes, as tied weights do", True)
    return Fallback(f"it is used as {layout}, for which the state has no room; {_REMEDY}", True)


def warn_of_surprises(network: Network) -> None:
    """Warns of the kernels that fall back."""
    members = {leaf for layer in network.layers for leaf in (layer.kernel, layer.bias)}
    others = {i: fallback(network, i) for i in range(len(network.paths)) if i not in members}
    lines = [
        f"{'/'.join(network.paths[i])}: {why.reason}."
        for i, why in others.items()
        if why.surprising
    ]
    if lines:
        head = "K-BFGS trains these leaves without factors; `mask` them out to accept that."
        warnings.warn("\n".join([head, *lines]), stacklevel=3)
