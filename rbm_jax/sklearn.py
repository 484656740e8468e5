"""An RBM as a scikit-learn transformer. Importing this module imports scikit-learn."""

import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
import optax
import scipy.sparse
import scipy.special
from flax import nnx
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state, gen_batches
from sklearn.utils.sparsefuncs import mean_variance_axis
from sklearn.utils.validation import check_is_fitted, validate_data

from _lossax.checks import as_array, check_count, check_number
from rbm_jax._src.evaluation.likelihood import pseudo_log_likelihood
from rbm_jax._src.model.base import Params, params_of
from rbm_jax._src.model.layers import RBM
from rbm_jax._src.model.units import (
    Bernoulli,
    Categorical,
    Gaussian,
    Unit,
    copies,
    in_unit_interval,
)
from rbm_jax._src.sampling.samplers import PersistentChains
from rbm_jax._src.training.coordinates import natural_units, scaled
from rbm_jax._src.training.fit import fit
from rbm_jax._src.training.loss import contrastive_loss

__all__ = ["RBMTransformer"]

_ONLINE_RATE = 0.1  # BernoulliRBM's default.
_BLOCK_VALUES = 2**22  # Entries of `X` that are made dense at a time.


class RBMTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Takes the place of `sklearn.neural_network.BernoulliRBM`, with any of our units.

    Args:
        n_components: The number of hidden units.
        learning_rate: A number gives SGD at that rate, as in `BernoulliRBM`; by default,
            `rbm_jax.fit` uses Adam. Both are centered.
        batch_size: Examples in a step.
        n_iter: Epochs.
        verbose: Whether to show a progress bar.
        random_state: As everywhere in scikit-learn.
        visible: The visible unit. By default Bernoulli; but data outside [0, 1], which those
            cannot model, get Gaussian units of their own deviation, with a warning.
        hidden: The hidden unit; by default Bernoulli.

    Attributes:
        components_: Weights of shape `(n_components, n_features)`. The hidden pre-activations
            are `X @ components_.T + intercept_hidden_`.
        intercept_hidden_, intercept_visible_: The biases.
        h_samples_: The hidden states of the chains that `partial_fit` carries on.
        visible_, hidden_: The units in use.

    Examples:
        >>> RBMTransformer(2, n_iter=1, random_state=0).fit_transform(np.eye(4)).shape
        (4, 2)
    """

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: float | None = None,
        batch_size: int = 10,
        n_iter: int = 10,
        verbose: int = 0,
        random_state: Any = None,
        visible: Unit | None = None,
        hidden: Unit | None = None,
    ):
        self.n_components = n_components
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.verbose = verbose
        self.random_state = random_state
        self.visible = visible
        self.hidden = hidden

    def fit(self, X: Any, y: Any = None) -> Self:
        """Trains a new model on `X`, which may be sparse."""
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float32)
        rbm = self._start(X)
        if self.n_iter:
            rate = self.learning_rate
            fit(
                rbm,
                X,
                key=self._key(),
                epochs=self.n_iter,
                batch_size=self.batch_size,
                optimizer=None if rate is None else _sgd(rate, self.visible_, self.hidden_),
                progress=bool(self.verbose),
            )
        return self._keep(rbm, self._chains(rbm, X))

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Takes one plain SGD step on all of `X`, by default at rate 0.1."""
        new = not hasattr(self, "components_")
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float32, reset=new)
        rbm = self._start(X) if new else self.to_rbm()
        chains = self._chains(rbm, X) if new else self.h_samples_
        optimizer = _sgd(self.learning_rate or _ONLINE_RATE, self.visible_, self.hidden_)
        negatives, (chains,) = PersistentChains().step(rbm, X[:1], self._key(), (chains,))
        params = params_of(rbm)
        for block in _blocks(X):
            share = block.shape[0] / X.shape[0]
            params = _descend(optimizer, params, rbm, rbm.as_visible(block, "X"), negatives, share)
        if not all(np.isfinite(array).all() for array in params.values()):
            raise FloatingPointError("This step diverged and was dropped. Lower `learning_rate`.")
        nnx.update(rbm, params)
        return self._keep(rbm, chains)

    def transform(self, X: Any) -> np.ndarray:
        """Returns the hidden means. Scaled test data may stray outside [0, 1]."""
        X = self._checked(X)
        x = X @ self.components_.T.astype(X.dtype) + self.intercept_hidden_
        return scipy.special.expit(x) if self.hidden_.levels else x

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Returns the visible means, given hidden values."""
        return np.array(self.to_rbm().decode(np.asarray(X)))

    def gibbs(self, v: Any) -> np.ndarray:
        """Returns `v` after one Gibbs sweep. Each call draws fresh noise."""
        return np.array(self.to_rbm().gibbs(self._key(), v))

    def score_samples(self, X: Any) -> np.ndarray:
        """Returns the pseudo-log-likelihood at one random feature, with `X` on the unit's levels.

        For Gaussian units it returns the log-likelihood up to a constant.
        """
        X, rbm = self._checked(X), self.to_rbm()
        seed = check_random_state(self.random_state).randint(2**31)

        def score(index: int, block: np.ndarray) -> np.ndarray:
            if self.visible_.levels is None:
                return -np.asarray(rbm.free_energy(block))
            n, key = copies(self.visible_), jax.random.fold_in(jax.random.key(seed), index)
            return np.asarray(pseudo_log_likelihood(rbm, np.round(n * block) / n, key))

        return np.concatenate([score(*pair) for pair in enumerate(_blocks(X))])

    def to_rbm(self) -> RBM:
        """Returns a copy of the fitted model as an `rbm_jax.RBM`."""
        check_is_fitted(self)
        rbm = self._build(0)
        params = {
            "kernel": self.components_.T / self._gain_ratio(),
            "visible_bias": self.intercept_visible_,
            "hidden_bias": self.intercept_hidden_,
        }
        nnx.update(rbm, jax.tree.map(lambda p: jax.device_put(p.astype(np.float32)), params))
        return rbm

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _checked(self, X: Any) -> Any:
        check_is_fitted(self)
        floats = (np.float64, np.float32)
        return validate_data(self, X, accept_sparse="csr", dtype=floats, reset=False)

    def _start(self, X: Any) -> RBM:
        check_count("n_components", self.n_components)
        check_count("batch_size", self.batch_size)
        check_count("n_iter", self.n_iter, 0)
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate, lambda r: r > 0, "positive, or None")
        if getattr(self.visible, "learn_scale", False):
            raise ValueError("`visible` cannot learn its scale here; put a StandardScaler first.")
        if isinstance(self.visible, Categorical):
            raise ValueError("`visible` cannot be Categorical here; use `rbm_jax.RBM` itself.")
        self.visible_, self.hidden_ = self.visible or _unit_for(X), self.hidden or Bernoulli()
        self.random_state_ = check_random_state(self.random_state)
        return self._build(self.random_state_.randint(2**31))

    def _build(self, seed: int) -> RBM:
        size = self.n_features_in_, self.n_components
        return RBM(*size, visible=self.visible_, hidden=self.hidden_, rngs=nnx.Rngs(seed))

    def _chains(self, rbm: RBM, X: Any) -> jax.Array:
        first = X[np.arange(self.batch_size) % X.shape[0]]
        return rbm(first, key=self._key())

    def _keep(self, rbm: RBM, chains: Any) -> Self:
        self.components_ = np.array(rbm.kernel[...]).T * self._gain_ratio()
        self.intercept_visible_ = np.array(rbm.visible_bias[...])
        self.intercept_hidden_ = np.array(rbm.hidden_bias[...])
        self.h_samples_ = np.array(chains)
        return self

    def _gain_ratio(self) -> float:
        return math.sqrt(self.visible_.gain / self.hidden_.gain)

    def _key(self) -> jax.Array:
        return jax.random.key(self.random_state_.randint(2**31))


def _blocks(X: Any) -> Iterator[np.ndarray]:
    """Dense rows, so few at a time that sparse and wide data need little memory."""
    size = max(1, _BLOCK_VALUES // X.shape[1])
    return (as_array(X[rows], "`X`") for rows in gen_batches(X.shape[0], size))


def _unit_for(X: Any) -> Unit:
    if in_unit_interval(X.min(), X.max()):
        return Bernoulli()
    warnings.warn(
        "`X` goes outside [0, 1], so it is modelled by Gaussian visible units. Scale it to "
        "[0, 1] for Bernoulli units, or choose with `visible`.",
        stacklevel=4,
    )
    variances = mean_variance_axis(X, 0)[1] if scipy.sparse.issparse(X) else X.var(0, float)
    return Gaussian(math.sqrt(variances.mean()) or 1.0)


@functools.lru_cache(maxsize=32)  # The same object again reuses its compiled loop.
def _sgd(rate: float, visible: Unit, hidden: Unit) -> optax.GradientTransformation:
    """SGD with the units' gains divided out, so that one rate suits them all."""
    n_visible, n_hidden = copies(visible), copies(hidden)
    gains = {"kernel": max(n_visible, n_hidden), "visible_bias": n_visible, "hidden_bias": n_hidden}
    scale = lambda layer: optax.tree.scale(-rate, scaled(layer, gains, -1))
    return optax.stateless(lambda grads, _: tuple(map(scale, grads)))


@functools.partial(jax.jit, static_argnums=0)
def _descend(
    sgd: optax.GradientTransformation,
    params: Params,
    rbm: RBM,
    v: Any,
    negatives: Any,
    share: float,
) -> Params:
    """Adds to `params` a block's share of the step from `rbm`."""
    grads = params_of(jax.grad(contrastive_loss)(rbm, v, negatives=negatives))
    (updates,), _ = sgd.update((scaled(grads, natural_units(rbm), 2),), sgd.init(grads))
    return optax.tree.add_scale(params, share, updates)
