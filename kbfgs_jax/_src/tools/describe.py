"""Shows how K-BFGS sees a model, from shapes alone."""

import dataclasses
from typing import Any, NamedTuple

import jax
import optax

from _lossax import checks
from _lossax.model import Layout, natural_layout
from _lossax.trees import PyTree, is_floating, named_leaves, paths
from kbfgs_jax._src.alias import kbfgs
from kbfgs_jax._src.state import states_in
from kbfgs_jax._src.statistics.network import Network
from kbfgs_jax._src.statistics.passes import DescribedLoss, ValueFn, trace_loss
from kbfgs_jax._src.tools.treatments import fallback, layer_summary


class Treatment(NamedTuple):
    """One leaf's line in a `Description`."""

    shape: tuple[int, ...]
    method: str  # "preconditioned", "fallback", or "none" if K-BFGS does not move it.
    factors: str  # The forms of a kernel's input and output factor; empty for other leaves.
    detail: str


@dataclasses.dataclass(frozen=True)
class Description:
    """How each leaf is treated. It prints as a table.

    Attributes:
        leaves: A `Treatment` by the leaf's name, such as `"Dense_0/kernel"`.
        param_bytes: The size of the parameters.
        state_bytes: The size of the optimizer's whole state.
    """

    leaves: dict[str, Treatment]
    param_bytes: int
    state_bytes: int

    @property
    def preconditioned(self) -> list[str]:
        """The names of the leaves that have Kronecker factors."""
        return [name for name, leaf in self.leaves.items() if leaf.method == "preconditioned"]

    def __repr__(self) -> str:
        rows = [("leaf", "shape", "treatment", "factors", "detail")]
        rows += [(name, str(leaf.shape), *leaf[1:]) for name, leaf in self.leaves.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        ratio = self.state_bytes / max(self.param_bytes, 1)
        return "\n".join(
            [*lines, f"state: {self.state_bytes:,} bytes, {ratio:.1f} times the parameters"]
        )


def _bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _treat(network: Network, state: optax.OptState) -> dict[str, Treatment]:
    leaves = network.slots.leaves
    # Under `optax.partition`, each K-BFGS has its own leaves.
    own = next(x for x in states_in(state) if paths(x.momentum) == [leaf.path for leaf in leaves])
    lines = {i: ("fallback", "", fallback(network, i).reason) for i in network.others}
    for layer in network.layers:
        curvature = own.curvature[str(layer.option.block)]
        forms = (type(factor).__name__.lower() for factor in (curvature.inputs, curvature.outputs))
        lines[layer.kernel] = "preconditioned", " × ".join(forms), layer_summary(network, layer)
        if layer.bias is not None:
            lines[layer.bias] = "preconditioned", "", f"bias of {leaves[layer.kernel].name}"
    return {leaves[i].name: Treatment(leaves[i].shape, *line) for i, line in lines.items()}


def describe(
    value_fn: ValueFn, params: optax.Params, tx: optax.GradientTransformationExtraArgs | None = None
) -> Description:
    """Returns a table of how each leaf is treated and why, with the size of the state.

    It traces the loss and computes nothing, so `params` may hold `jax.ShapeDtypeStruct`.

    Args:
        value_fn: The loss of one batch, as a function of the parameters.
        params: The parameters.
        tx: A K-BFGS transformation, or a chain that holds one; by default `kbfgs()`.

    Examples:
        >>> import jax.numpy as jnp
        >>> params = {"kernel": jnp.ones((3, 2)), "bias": jnp.ones((1, 2)), "gain": jnp.ones(())}
        >>> loss = lambda p: jnp.sum(p["gain"] * (jnp.ones((8, 3)) @ p["kernel"] + p["bias"]))
        >>> table = describe(loss, params)
        >>> table.preconditioned
        ['bias', 'kernel']
        >>> table.leaves["gain"].method, table.leaves["kernel"].detail
        ('fallback', 'dense, 3 → 2')
    """
    loss, tx = DescribedLoss(checks.require_value_fn(value_fn, "describe")), tx or kbfgs()

    def find_layers(params: PyTree) -> optax.OptState:
        states_in(state := tx.init(params))
        tx.update(params, state, params, value_fn=loss, warm_start=())  # It takes no step.
        return state

    state = jax.eval_shape(find_layers, params)
    treatments = {k: v for network in loss.networks for k, v in _treat(network, state).items()}
    shapes = jax.eval_shape(lambda p: p, params)

    def elsewhere(leaf: Any) -> Treatment:
        detail = "not given to K-BFGS" if is_floating(leaf) else "not floating"
        return Treatment(leaf.shape, "none", "", detail)

    leaves = {name: treatments.get(name) or elsewhere(x) for name, x in named_leaves(shapes)}
    return Description(leaves, _bytes(shapes), _bytes(state))


def find_layouts(value_fn: ValueFn, params: optax.Params) -> PyTree:
    """Returns the `Layout` in which the loss uses each kernel, and `None` for other leaves.

    Given as `layouts`, it replaces the guesses that `init` makes from shapes and names. Then
    each group of a convolution has its own factors, and the state has no slots for other guesses.

    Examples:
        >>> import jax.numpy as jnp
        >>> loss = lambda p: jnp.einsum("bi,oei->beo", jnp.ones((8, 4)), p["w"]).sum()
        >>> find_layouts(loss, {"w": jnp.ones((2, 3, 4))})
        {'w': Layout(input_axes=(2,), output_axes=(0, 1), groups=1)}
    """
    value_fn = checks.require_value_fn(value_fn, "find_layouts")
    layouts: list[Layout | None] = []

    def look(params: PyTree) -> None:
        trace = trace_loss(lambda p: (value_fn(p), None), params)
        shapes = [leaf.shape for leaf in jax.tree.leaves(params) if is_floating(leaf)]
        layouts.extend(map(natural_layout, trace.uses, shapes))

    jax.eval_shape(look, params)
    found = iter(layouts)
    return jax.tree.map(lambda leaf: next(found) if is_floating(leaf) else None, params)
