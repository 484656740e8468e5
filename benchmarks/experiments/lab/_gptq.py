"""GPTQ with activation order (Frantar et al., ICLR 2023, Algorithm 1), as a peer.

Layers are quantized as the model reaches them, so each sees the inputs that the quantized layers
below it give. Scales are fixed beforehand ("static groups"), as activation order needs.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import lab_jax
from _lossax import jaxpr

_DAMPING = 0.01  # Of the Hessian's mean diagonal, as in the paper.
_LAZY_ROWS = 32  # Their updates reach the later rows at once. It changes only the speed.


def round_matrix(
    w: np.ndarray, hessian: np.ndarray, scales: np.ndarray, alphabet: tuple[int, ...]
) -> np.ndarray:
    """Quantizes (inputs, outputs) to evenly spaced codes, with a scale for each weight."""
    order = np.argsort(-np.diag(hessian))
    w, scales, hessian = w[order], scales[order], hessian[np.ix_(order, order)].astype(float)
    hessian += _DAMPING * np.diag(hessian).mean() * np.eye(len(w))
    root = scipy.linalg.cholesky(scipy.linalg.inv(hessian)).astype(w.dtype)
    lowest, step, q = alphabet[0], alphabet[1] - alphabet[0], np.empty_like(w)
    for start in range(0, len(w), _LAZY_ROWS):
        stop, errors = min(start + _LAZY_ROWS, len(w)), []
        for i in range(start, stop):
            position = np.round((w[i] / np.where(scales[i] == 0, 1, scales[i]) - lowest) / step)
            q[i] = (np.clip(position, 0, len(alphabet) - 1) * step + lowest) * scales[i]
            errors.append((w[i] - q[i]) / root[i, i])
            w[i + 1 : stop] -= np.outer(root[i, i + 1 : stop], errors[-1])
        w[stop:] -= root[start:stop, stop:].T @ np.array(errors)
    return q[np.argsort(order)]


def gptq(
    apply: Callable[..., jax.Array], params: dict[str, Any], nearest: dict[str, Any], inputs: Any
) -> dict[str, Any]:
    """Returns float parameters in which the matrices that are packed in `nearest` are quantized.

    Args:
        apply: The model, which must hand each matrix straight to a product.
        params: A flat checkpoint.
        nearest: `lab_jax.quantize` without data, whose scales and levels are used.
        inputs: All the calibration data, as one batch.
    """
    nested, _ = jaxpr.trace(lambda p: apply(p, inputs), params)
    program, _ = jaxpr.trace(lambda p: jaxpr.run(nested, jax.tree.leaves(p), jaxpr.inline), params)
    names = dict(zip(program.invars, sorted(params), strict=True))
    waiting = {var for var, name in names.items() if isinstance(nearest[name], lab_jax.PackedArray)}
    values, result = program.consts | {var: params[name] for var, name in names.items()}, {}
    last_use = {var: i for i, eqn in enumerate(program.eqns) for var in jaxpr.variables(eqn.invars)}
    for i, eqn in enumerate(program.eqns):
        for var in waiting.intersection(jaxpr.variables(eqn.invars)):
            side, packed = eqn.invars.index(var), nearest[names[var]]
            summed, _ = eqn.params["dimension_numbers"]
            x = jnp.moveaxis(jaxpr.read(values, eqn.invars[1 - side]), summed[1 - side][0], -1)
            x = x.reshape(-1, x.shape[-1])
            turn = np.transpose if summed[side] == (1,) else np.asarray
            w, scales = (
                turn(np.broadcast_to(a, packed.shape)) for a in (values[var], packed.scales())
            )
            q = round_matrix(w, np.asarray(x.T @ x), scales, packed.alphabet)
            values[var] = result[names[var]] = jnp.asarray(turn(q))
            waiting.remove(var)
        if not waiting:
            break
        outputs = jaxpr.bind(eqn, [jaxpr.read(values, atom) for atom in eqn.invars])
        values.update(zip(eqn.outvars, outputs, strict=True))
        for var in jaxpr.variables(eqn.invars):
            if last_use[var] == i:  # The activations of the whole set would not fit otherwise.
                values.pop(var, None)
    return params | result
