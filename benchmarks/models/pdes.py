"""Four physics-informed problems, each with a reference solution computed here.

Burgers builds its initial and boundary values into the solution. The others penalize them, so
their losses have two terms.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special
from scipy.stats import qmc

Layers: TypeAlias = list[dict[str, jax.Array]]
Field: TypeAlias = Callable[[jax.Array], jax.Array]  # A scalar function of one point.

VISCOSITY = 0.01 / np.pi
DIFFUSION = 1e-4
_BOUNDARY_WEIGHT = 100.0  # The equations' residuals hold derivatives, which are the larger.


class Term(NamedTuple):
    """A residual at one point, the points at which it is squared, and the weight of the mean."""

    residual: Callable[[Layers, jax.Array], jax.Array]
    points: np.ndarray
    weight: float


@dataclasses.dataclass(frozen=True)
class Problem:
    """A PDE on a box, with a tanh network for its solution.

    Attributes:
        axes: The name of each coordinate.
        ansatz: The solution at a point, given the network as a function.
        features: The size of the network's input.
        residual: The equation's residual at a point, given the solution.
        place: Maps points of the unit cube to the domain, more of them where the solution is steep.
        reference: Returns a grid of shape (rows, columns, coordinates), and the solution on it.
        boundary: The solution on the boundary, if a penalty imposes it.
        faces: How many faces of the box that covers, in the order x₁ = 0, x₁ = 1, x₂ = 0, ...
    """

    axes: tuple[str, ...]
    ansatz: Callable[[Field, jax.Array], jax.Array]
    features: int
    residual: Callable[[Field, jax.Array], jax.Array]
    place: Callable[[np.ndarray], np.ndarray]
    reference: Callable[[], tuple[np.ndarray, np.ndarray]]
    boundary: Field | None = None
    faces: int = 0

    def init(self, widths: tuple[int, ...], seed: int) -> Layers:
        """Returns Glorot-normal kernels and zero biases."""
        random, sizes = np.random.default_rng(seed), (self.features, *widths, 1)
        return [
            {
                "kernel": jnp.asarray(random.normal(0, np.sqrt(2 / (m + n)), (m, n))),
                "bias": jnp.asarray(np.zeros(n)),
            }
            for m, n in itertools.pairwise(sizes)
        ]

    def solution(self, layers: Layers) -> Field:
        """Returns the solution that the parameters stand for."""

        def network(x: jax.Array) -> jax.Array:
            for layer in layers[:-1]:
                x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
            return (x @ layers[-1]["kernel"] + layers[-1]["bias"])[0]

        return functools.partial(self.ansatz, network)

    def terms(self, points: int, seed: int) -> list[Term]:
        """Returns the equation at `points` Halton points, and any penalty at a quarter as many."""
        sampler = qmc.Halton(len(self.axes), seed=seed)
        equation = lambda layers, point: self.residual(self.solution(layers), point)
        terms = [Term(equation, self.place(sampler.random(points)), 1.0)]
        if (known := self.boundary) is not None:
            mismatch = lambda layers, point: self.solution(layers)(point) - known(point)
            edge = sampler.random(points // 4)
            face = np.random.default_rng(seed).integers(self.faces, size=len(edge))
            edge[np.arange(len(edge)), face // 2] = face % 2
            terms.append(Term(mismatch, self.place(edge), _BOUNDARY_WEIGHT))
        return terms

    def predict(self, layers: Layers) -> jax.Array:
        """Returns the solution on the reference's grid."""
        return jax.vmap(jax.vmap(self.solution(layers)))(jnp.asarray(self.reference()[0]))

    def error(self, layers: Layers) -> jax.Array:
        """Returns the relative L2 error on the reference's grid."""
        truth = self.reference()[1]
        return jnp.linalg.norm(self.predict(layers) - truth) / np.linalg.norm(truth)


def loss(terms: list[Term], layers: Layers) -> jax.Array:
    """Returns the weighted sum of the terms' mean squares."""
    squares = (
        w * jnp.mean(jax.vmap(fn, (None, 0))(layers, jnp.asarray(x)) ** 2) for fn, x, w in terms
    )
    return functools.reduce(jnp.add, squares)


def _partial(u: Field, axis: int) -> Field:
    return lambda x: jax.jvp(u, (x,), (jnp.zeros_like(x).at[axis].set(1),))[1]


def _laplacian(u: Field, x: jax.Array) -> jax.Array:
    second = lambda e: jax.jvp(lambda y: jax.jvp(u, (y,), (e,))[1], (x,), (e,))[1]
    return jnp.stack([second(e) for e in jnp.eye(len(x), dtype=x.dtype)]).sum()


def _evolution(u: Field, point: jax.Array) -> tuple[jax.Array, ...]:
    """Returns u, u_t, u_x and u_xx at the point (t, x)."""
    along_x = jnp.array([0, 1], point.dtype)
    first = lambda y: jax.jvp(u, (y,), (along_x,))
    (value, u_x), (_, u_xx) = jax.jvp(first, (point,), (along_x,))
    return value, _partial(u, 0)(point), u_x, u_xx


def _grid(*axes: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)


def _burgers_residual(u: Field, point: jax.Array) -> jax.Array:
    value, u_t, u_x, u_xx = _evolution(u, point)
    return u_t + value * u_x - VISCOSITY * u_xx


def _burgers_place(unit: np.ndarray) -> np.ndarray:
    """Puts about a quarter of the points within 0.03 of the shock at x = 0."""
    z = 2 * unit[:, 1] - 1
    return np.stack([unit[:, 0], 0.06 * z + 0.94 * z**3], axis=1)


def cole_hopf(points: np.ndarray) -> np.ndarray:
    """Returns Burgers' exact solution at points (t, x), by Gauss-Hermite quadrature."""
    nodes, weights = special.roots_hermite(200)
    y = np.pi * (points[..., 1:] - np.sqrt(4 * VISCOSITY * points[..., :1]) * nodes)
    density = weights * np.exp(-np.cos(y) / (2 * np.pi * VISCOSITY))
    return -(np.sin(y) * density).sum(-1) / density.sum(-1)


@functools.cache
def _burgers_reference() -> tuple[np.ndarray, np.ndarray]:
    grid = _grid(np.linspace(0, 1, 51), np.linspace(-1, 1, 256))
    return grid, cole_hopf(grid)


def _allen_cahn_ansatz(network: Field, point: jax.Array) -> jax.Array:
    t, x = point
    return network(jnp.stack([2 * t - 1, jnp.cos(np.pi * x), jnp.sin(np.pi * x)]))


def _allen_cahn_residual(u: Field, point: jax.Array) -> jax.Array:
    value, u_t, _, u_xx = _evolution(u, point)
    return u_t - DIFFUSION * u_xx - 5 * value + 5 * value**3


@functools.cache
def _allen_cahn_reference(modes: int = 8192, steps: int = 1000) -> tuple[np.ndarray, np.ndarray]:
    """A Fourier solve, by Runge-Kutta's fourth-order rule with an integrating factor."""
    x, dt = np.linspace(-1, 1, modes, endpoint=False), 1 / steps
    half = np.exp(-DIFFUSION * (np.pi * np.arange(modes // 2 + 1)) ** 2 * dt / 2)

    def reaction(spectrum: np.ndarray) -> np.ndarray:
        u = np.fft.irfft(spectrum)
        return dt * np.fft.rfft(5 * u * (1 - u * u))

    v, frames = np.fft.rfft(x**2 * np.cos(np.pi * x)), []
    for step in range(steps + 1):
        if step % (steps // 50) == 0:
            frames.append(np.fft.irfft(v)[:: modes // 256])
        a = reaction(v)
        b = reaction(half * (v + a / 2))
        c = reaction(half * v + b / 2)
        d = reaction(half**2 * v + half * c)
        v = half**2 * v + (half**2 * a + 2 * half * (b + c) + d) / 6
    return _grid(np.linspace(0, 1, 51), x[:: modes // 256]), np.array(frames)


def _wave(point: jax.Array) -> jax.Array:
    return jnp.sin(np.pi * point[0]) * jnp.sin(4 * np.pi * point[1])


@functools.cache
def _helmholtz_reference() -> tuple[np.ndarray, np.ndarray]:
    grid = _grid(np.linspace(-1, 1, 101), np.linspace(-1, 1, 101))
    return grid, np.sin(np.pi * grid[..., 0]) * np.sin(4 * np.pi * grid[..., 1])


def _cosines(point: jax.Array) -> jax.Array:
    return jnp.cos(np.pi * point).sum()


@functools.cache
def _poisson_reference() -> tuple[np.ndarray, np.ndarray]:
    """A grid in the first two coordinates; the other three are random, so it fills the cube."""
    plane = _grid(np.linspace(0, 1, 101), np.linspace(0, 1, 101))
    grid = np.concatenate([plane, np.random.default_rng(0).random((101, 101, 3))], axis=-1)
    return grid, np.cos(np.pi * grid).sum(-1)


PROBLEMS = {
    "Burgers": Problem(
        axes=("t", "x"),
        ansatz=lambda net, p: p[0] * (1 - p[1] ** 2) * net(p) - jnp.sin(np.pi * p[1]),
        features=2,
        residual=_burgers_residual,
        place=_burgers_place,
        reference=_burgers_reference,
    ),
    "Allen-Cahn": Problem(
        axes=("t", "x"),
        ansatz=_allen_cahn_ansatz,
        features=3,
        residual=_allen_cahn_residual,
        place=lambda unit: unit * [1, 2] - [0, 1],
        reference=_allen_cahn_reference,
        boundary=lambda p: p[1] ** 2 * jnp.cos(np.pi * p[1]),
        faces=1,
    ),
    "Helmholtz": Problem(
        axes=("x", "y"),
        ansatz=lambda net, p: net(p),
        features=2,
        residual=lambda u, p: _laplacian(u, p) + u(p) - (1 - 17 * np.pi**2) * _wave(p),
        place=lambda unit: 2 * unit - 1,
        reference=_helmholtz_reference,
        boundary=_wave,
        faces=4,
    ),
    "Poisson": Problem(
        axes=("x₁", "x₂", "x₃", "x₄", "x₅"),
        ansatz=lambda net, p: net(2 * p - 1),
        features=5,
        residual=lambda u, p: _laplacian(u, p) + np.pi**2 * _cosines(p),
        place=lambda unit: unit,
        reference=_poisson_reference,
        boundary=_cosines,
        faces=10,
    ),
}
