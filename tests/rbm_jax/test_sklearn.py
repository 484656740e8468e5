import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from sklearn.neural_network import BernoulliRBM
from sklearn.utils.estimator_checks import check_estimator

import rbm_jax.sklearn
from rbm_jax import Bernoulli, Multinary
from rbm_jax.sklearn import RBMTransformer
from tests.rbm_jax.helpers import Enumeration, binary_data

PATTERNS = np.float32([[1, 1, 0, 0], [0, 0, 1, 1]] * 20)
# BernoulliRBM is excused from the same two.
EXCUSED = dict.fromkeys(
    ["check_methods_sample_order_invariance", "check_methods_subset_invariance"],
    "score_samples picks a random feature for each row, and computes in float32",
)


@pytest.mark.filterwarnings("ignore")
def test_estimator_checks():
    check_estimator(RBMTransformer(2, n_iter=1), expected_failed_checks=EXCUSED)


def test_bernoulli_rbm_reads_our_attributes_as_we_do():
    ours, theirs = RBMTransformer(3, random_state=0).fit(PATTERNS), BernoulliRBM(3).fit(PATTERNS)
    assert set(theirs.get_params()) <= set(ours.get_params())
    for name in ("components_", "intercept_hidden_", "intercept_visible_", "h_samples_"):
        assert getattr(ours, name).shape == getattr(theirs, name).shape
        setattr(theirs, name, getattr(ours, name))
    x = binary_data()
    np.testing.assert_allclose(ours.transform(x), theirs.transform(x), atol=1e-6)
    np.testing.assert_allclose(ours.to_rbm().free_energy(x), theirs._free_energy(x), atol=1e-5)
    assert (ours.gibbs(x) != ours.gibbs(x)).any()


@pytest.mark.parametrize("how", ["dense", "sparse", "online"])
def test_it_learns_two_patterns(how):
    model = RBMTransformer(3, learning_rate=0.5, n_iter=60, random_state=0)
    if how == "online":
        for _ in range(240):
            model.partial_fit(PATTERNS)
    else:
        model.fit(scipy.sparse.csr_array(PATTERNS) if how == "sparse" else PATTERNS)
    assert Enumeration(model.to_rbm()).p[[3, 12]].sum() > 0.8
    np.testing.assert_allclose(
        model.inverse_transform(model.transform(PATTERNS)), PATTERNS, atol=0.2
    )
    assert model.score_samples(PATTERNS).mean() > -1


def test_other_units_and_ranges():
    model = RBMTransformer(3, n_iter=0, visible=Multinary(9)).fit(PATTERNS)
    np.testing.assert_allclose(model.transform(PATTERNS), model.to_rbm()(PATTERNS), atol=1e-6)
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        model.fit(255 * PATTERNS)
    assert RBMTransformer(3, n_iter=0).fit(PATTERNS * 1.0000001).visible_ == Bernoulli()
    with pytest.warns(UserWarning, match="Gaussian"):
        assert RBMTransformer(3, n_iter=0).fit(255 * PATTERNS).visible_.scale == 127.5


def test_blocks_and_sparsity_change_no_result(monkeypatch):
    def results(x):
        online, whole = (RBMTransformer(3, n_iter=2, random_state=0) for _ in range(2))
        return online.partial_fit(x).components_, whole.fit(x).components_

    expected = results(binary_data())
    monkeypatch.setattr(rbm_jax.sklearn, "_BLOCK_VALUES", 4 * 30)
    np.testing.assert_allclose(results(scipy.sparse.csr_array(binary_data())), expected, atol=1e-6)


def test_sparse_and_wide_input_is_never_dense_as_a_whole(monkeypatch):
    monkeypatch.setattr(rbm_jax.sklearn, "_BLOCK_VALUES", 100 * 5000)
    x = scipy.sparse.eye_array(2000, 5000, format="csr", dtype=np.float32)  # 40 MB if dense.
    model = RBMTransformer(2, random_state=0)
    model.partial_fit(x[:100]).score_samples(x[:100])  # Compiles.
    tracemalloc.start()
    scores = model.partial_fit(x).score_samples(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scores.shape == (2000,)
    assert peak < 15e6
