"""The one rule for `axis_name`: which mapped axes work on one model.

`axis_name` names the axes of a `shard_map`, `pmap` or `vmap` whose members train one model
together; `()` says that each has a model of its own. For the default, `None`:

| the axis | is taken as |
|---|---|
| of a `shard_map`, with equal parameters along it | replicas, which split the batch |
| of a `shard_map`, with parameters that differ and a loss that communicates | parts of one model |
| the same, with a loss that does not communicate | separate models |
| of `vmap`, or of `pmap` without a name | separate models |
| without types (`vmap`, `pmap`, `check_vma=False`), with a loss averaged over it | replicas |

Whatever else could change the result is refused, with a request for `axis_name`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from _lossax import jaxpr
from _lossax.trees import PyTree, is_floating

T = TypeVar("T")
AxisName: TypeAlias = Hashable | Sequence[Hashable] | None
Axes: TypeAlias = tuple[Hashable, ...]

# What JAX calls the axis of a `pmap` that was given no name, and that no gradient can be
# averaged over. If this changes, such a `pmap` is refused like a named one.
_UNNAMED_PMAP = "_internal_pmap_axis_name"


class Replicas(NamedTuple):
    """The mapped axes that work on one model.

    Attributes:
        axes: Those along which devices hold the same parameters and other examples.
        parts: Those along which they hold different parts of the parameters.
    """

    axes: Axes
    parts: Axes = ()

    @classmethod
    def find(
        cls, axis_name: AxisName, params: PyTree, loss: jaxpr.Program, gradients: PyTree = None
    ) -> Self:
        """Applies the rule.

        Args:
            axis_name: The user's argument.
            params: The parameters, or their leaves.
            loss: The traced loss.
            gradients: The incoming gradients, if any. They reveal replicas whose parameters
                were cast to varying.
        """
        if axis_name is not None:
            return cls(_as_axes(axis_name))
        manual, exchanges = _manual_axes(), _exchanges(loss)
        typed, differing = cls(manual)._tracked(), _differing(params, gradients)
        replicas, parts = [], []
        for axis in dict.fromkeys((*manual, *exchanges)):
            if axis not in typed:
                if exchanges.get(axis) == {()}:
                    replicas.append(axis)
                elif axis != _UNNAMED_PMAP and lax.axis_size(axis) > 1:
                    raise ValueError(
                        f"Nothing shows whether the members of the mapped axis {axis!r} train one "
                        f"model. If they split its batch, pass `axis_name`={axis!r}; if each has "
                        "a model of its own, pass `axis_name`=()."
                    )
            elif axis not in differing:
                replicas.append(axis)
            elif axis in exchanges or any(axis not in _varying_in(x) for x in _weights(params)):
                parts.append(axis)
        return cls(tuple(replicas), tuple(parts))

    def whole(self, owner: str) -> Self:
        """Returns the replicas, for a method that cannot work on a part of the parameters."""
        if self.parts:
            raise ValueError(
                f"One model's `params` are split over the `shard_map` axes {set(self.parts)}, but "
                f"{owner} needs whole layers. Call `update` outside `shard_map`, where sharded "
                "parameters work. If each device has a model of its own, pass `axis_name=()`."
            )
        return self

    @property
    def size(self) -> int:
        """The number of replicas."""
        return lax.axis_size(self.axes) if self.axes else 1

    def index(self) -> jax.Array | int:  # type: ignore[override]
        """Returns this replica's number."""
        return lax.axis_index(self.axes) if self.axes else 0

    def local(self, x: jax.Array) -> jax.Array:
        """Marks an array as each device's own, so that gradients by it are not summed."""
        axes = tuple(a for a in self.axes if a in _manual_axes() and a not in _varying_in(x))
        return lax.pcast(x, axes, to="varying") if axes else x

    def average(self, x: jax.Array) -> jax.Array:
        """Returns the mean over the replicas."""
        return lax.pmean(self.local(x), self.axes) if self.axes else x

    def mean_loss(self, loss: jax.Array) -> jax.Array:
        """Returns the loss to differentiate; `mean_gradient` completes its derivatives."""
        return self.splitting(jax.typeof(loss)).average(loss)

    def mean_gradient(self, gradient: jax.Array, leaf: jax.Array) -> jax.Array:
        """Turns a derivative of `mean_loss` by `leaf` into that of the mean over the replicas."""
        # Where types say that the leaf is shared, JAX has summed the replicas' shares already.
        own = self.splitting(jax.typeof(leaf))
        summed = type(self)(tuple(own._tracked()))
        return own.average(gradient) * summed.size if own.axes else gradient

    def _tracked(self) -> frozenset[Hashable]:
        """The axes for which types say what varies; none without `check_vma`."""
        return _varying_in(self.local(jnp.zeros(()))) if self.axes else frozenset()

    def splitting(self, aval: Any) -> Self:
        """Returns the axes that share out a value's rows, as opposed to repeating them."""
        repeating = self._tracked() - _varying(aval)
        return type(self)(tuple(axis for axis in self.axes if axis not in repeating))

    def own_gradient(self, gradient: jax.Array, loss: jax.Array) -> jax.Array:
        """Scales a gradient to that of the mean loss over the rows that it holds."""
        count = lambda x: type(self)(tuple(_varying_in(x) & set(self.axes))).size
        # A loss averaged over devices shrinks each one's share. A repeated value sums theirs.
        scale = count(gradient) / count(loss)
        return gradient if scale == 1 else scale * gradient


def replicas_for_gradient(
    axis_name: AxisName, fn: Callable[[PyTree], PyTree], params: PyTree, gradients: PyTree = None
) -> Replicas:
    """Applies the rule for a method that differentiates the loss, the first result of `fn`.

    Its derivatives must be on the scale of the user's own, who may have summed or averaged the
    gradients of a loss that differs between devices. So such a loss needs `axis_name`.
    """
    if axis_name is not None:
        if split := _differing(params, gradients) & set(_as_axes(axis_name)):
            raise ValueError(
                f"`axis_name` is for replicas, but the parameters differ along {set(split)}. If "
                "they are parts of one model, leave it out and average the loss with `lax.pmean`."
            )
        return Replicas(_as_axes(axis_name))
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(params))
    if not traced and not _manual_axes():
        return Replicas(())  # Eager code need not be traceable.
    loss, _ = jaxpr.trace(fn, params)
    found = Replicas.find(None, params, loss, gradients)
    own = _varying(jaxpr.aval(loss.outvars[0]))
    if axes := tuple(a for a in (*found.axes, *found.parts) if a in own and lax.axis_size(a) > 1):
        raise ValueError(
            f"The loss differs between the devices of the `shard_map` axes {axes}, which train one "
            f"model. Return `jax.lax.pmean(loss, {axes})` (or `psum`) from it; or, if you average "
            f"the gradients of replicated parameters yourself, pass `axis_name`={axes}."
        )
    return found._replace(axes=tuple(a for a in found.axes if lax.axis_size(a) > 1))


def splitting_axes(axis_name: AxisName, leaf: jax.Array, name: str) -> Axes:
    """Applies the rule without a loss: returns the axes to sum over for a whole leaf's statistics.

    Replicas and separate models both hold whole leaves, so only a leaf that `shard_map`'s types
    show to differ between devices is in doubt.
    """
    if axis_name is not None:
        return Replicas(_as_axes(axis_name)).splitting(jax.typeof(leaf)).axes
    differing = _varying_in(leaf)
    if axes := tuple(a for a in _manual_axes() if a in differing and lax.axis_size(a) > 1):
        raise ValueError(
            f"{name} differs between the devices of the `shard_map` axes {axes}. If they hold "
            f"parts of one leaf, pass `axis_name`={axes}; if each has a model of its own, pass "
            "`axis_name`=()."
        )
    return ()


def varying_like(tree: T, like: PyTree) -> T:
    """Marks each leaf as varying wherever a leaf of `like` does, as loops and branches need."""
    return jax.tree.map(Replicas(tuple(_varying_in(like))).local, tree)


def zeros_over(loops: tuple[int, ...], aval: Any) -> jax.Array:
    """Returns zeros for each turn of some loops, which can be added to a value of type `aval`."""
    typed = aval.sharding.mesh.explicit_axes
    spec = PartitionSpec(*(None for _ in loops), *aval.sharding.spec) if typed else None
    zeros = jnp.zeros((*loops, *aval.shape), aval.dtype, out_sharding=spec)
    return Replicas(tuple(_varying(aval))).local(zeros)


def _as_axes(axis_name: AxisName) -> Axes:
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def _manual_axes() -> Axes:
    return jax.sharding.get_abstract_mesh().manual_axes


def _varying(aval: Any) -> frozenset[Hashable]:
    return aval.manual_axis_type.varying


def _varying_in(tree: PyTree) -> frozenset[Hashable]:
    return frozenset[Hashable]().union(*(_varying(jax.typeof(x)) for x in jax.tree.leaves(tree)))


def _differing(params: PyTree, gradients: PyTree) -> frozenset[Hashable]:
    """The axes along which the parameters vary, and not merely as copies with one gradient."""
    return _varying_in(params) & _varying_in(_weights(gradients) or params)


def _weights(tree: PyTree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_floating(leaf)]


def _exchanges(program: jaxpr.Program) -> dict[Hashable, set[tuple[int, ...]]]:
    """Returns the shapes of what a program communicates along each mapped axis around it."""
    names = lambda eqn: {effect.name for effect in eqn.effects if hasattr(effect, "name")}
    varying = lambda atoms: {axis for x in atoms for axis in _varying(jaxpr.aval(x))}
    outer = {axis for eqn in program.eqns for axis in names(eqn)}
    shapes: dict[Hashable, set[tuple[int, ...]]] = {}
    for eqn in jaxpr.all_equations(program.eqns):
        # Reading a device's index, or casting a value to varying, sends nothing.
        if (axes := names(eqn) & outer) and eqn.invars and not jaxpr.bodies(eqn):
            for axis in sorted(axes - (varying(eqn.outvars) - varying(eqn.invars)), key=str):
                shapes.setdefault(axis, set()).update(jaxpr.aval(x).shape for x in eqn.outvars)
    return shapes
