"""Says in words how each leaf is treated, and why."""

import warnings
from typing import NamedTuple

from _lossax.model import Role, block_indices, natural_layout, products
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


def _why_not_captured(network: Network, leaf: int) -> str:
    trace, described = network.trace, network.slots.leaves[leaf]
    uses, readers = trace.uses[leaf], ", ".join(sorted(trace.readers[leaf]))
    if leaf in trace.hidden:
        return f"it enters {trace.hidden[leaf]}, where its uses cannot be followed"
    if not uses:
        return f"no layer uses it as it is; it is read by {readers or 'nothing'}"
    if (layout := natural_layout(uses, described.shape)) is None:
        return "its uses disagree on its input and output axes, as tied weights do"
    options = network.slots.options[leaf]
    if not any(block_indices(uses, option.layout, described.shape) for option in options):
        return f"it is used as {layout}, for which the state has no slots; {_REMEDY}"
    return "the loss has `remat`" if trace.rematerializes else "only some of its uses add its bias"


def layer_summary(network: Network, layer: Layer) -> str:
    """Names a layer's kind, and whatever is unusual about its uses."""
    calls = [index.call for index in layer.indices]
    stack, inputs, outputs = layer.sizes
    kinds = " and ".join(dict.fromkeys(_KINDS[type(call.product)] for call in calls)) or "matrix"
    notes = [f"{kinds}, {f'{stack} of ' * (stack > 1)}{inputs} → {outputs}"]
    if not layer.captured:
        return f"{notes[0]}, from its gradient: {_why_not_captured(network, layer.kernel)}"
    if any(call.loops for call in calls):
        notes.append("in a scan")
    if len(calls) > 1:
        notes.append(f"{len(calls)} uses")
    shape = network.leaves[layer.kernel].shape
    finest = natural_layout(network.trace.uses[layer.kernel], shape)
    if finest is not None and (count := finest.sizes(shape)[0]) > stack:
        notes.append(f"its {count} groups share their factors; for their own, {_REMEDY}")
    if readers := network.trace.readers[layer.kernel]:
        notes.append(f"also read by {', '.join(sorted(readers))}")
    return ", ".join(notes)


def fallback(network: Network, leaf: int) -> Fallback:
    """Explains a leaf that is in no layer."""
    trace, described = network.trace, network.slots.leaves[leaf]
    used, readers = trace.uses[leaf] or leaf in trace.hidden, trace.readers[leaf]
    if not network.slots.selected[leaf]:
        return Fallback("left out by `mask`", False)
    if not (used or readers):
        return Fallback("the loss has no gradient by it", False)
    matrix = trace.uses[leaf] or network.slots.options[leaf] or "dot_general" in readers
    if len(described.shape) < 2 or not matrix:
        return Fallback("neither a kernel nor the bias of one", False)
    named = described.role == Role.KERNEL and "dot_general" not in readers
    return Fallback(_why_not_captured(network, leaf), bool(used) or named)


def warn_of_fallbacks(network: Network) -> None:
    """Warns of the kernels for which a published method has no factors."""
    reasons = {network.slots.leaves[i].name: fallback(network, i) for i in network.others}
    if lines := [f"{name}: {why.reason}." for name, why in reasons.items() if why.surprising]:
        head = "This method trains these leaves without factors. Use `kbfgs`, or `mask` them out."
        warnings.warn("\n".join([head, *lines]), stacklevel=3)
