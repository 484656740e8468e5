import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import landscape_jax as lj
from tests.landscape_jax.helpers import close, examples, logits, mlp


def test_the_two_forms_of_a_barrier():
    ramp = lambda w: w
    assert lj.barrier(ramp, 0.0, 1.0, num=3).height == 0
    assert lj.barrier(ramp, 0.0, 1.0, num=3, form="mean") == (0.5, 1, "mean")


def test_a_barrier_ignores_what_lies_beyond_the_ends():
    surface = lj.evaluate(lambda w: w - w**3, lj.line(0.0, 1.0, num=51, span=(-3, 2)))
    close(surface.barrier()[:2], [0.6 - 0.6**3, 0.6])
    with pytest.raises(ValueError, match="holds 0 and 1"):
        lj.evaluate(lambda w: w - w**3, lj.line(0.0, 1.0, num=4, span=(-3, 2))).barrier()
    with pytest.raises(ValueError, match="odd"):
        lj.barrier(jnp.sin, 0.0, 1.0, num=4)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_one_overflow_makes_the_barrier_non_finite(bad):
    found = lj.barrier(lambda w: jnp.where(w == 0.25, bad, w), 0.0, 1.0, num=5)
    assert not math.isfinite(found.height)
    assert found.alpha == 0.25


def test_the_basin_of_a_quadratic():
    curvature, direction = np.array([1, 8], "f"), np.array([3, 0.5], "f")
    basin = lj.basin_width(lambda w: 2 + (curvature * w**2).sum() / 2, np.zeros(2, "f"), direction)
    radius = math.sqrt(2 * 0.1 / (curvature @ direction**2))
    close(basin, [2 * radius, radius, radius])


def test_a_basin_ends_at_the_first_crossing_or_overflow_or_not_at_all():
    bumpy = lambda w: jnp.where(w > 0, jnp.sin(20 * w), 0 * jnp.sqrt(w + 0.7))
    close(lj.basin_width(bumpy, 0.0, 1.0, epsilon=0.5)[1:], [math.pi / 120, 0.7])
    close(lj.basin_width(lambda w: w, 0.0, 1.0), [math.inf, 0.1, math.inf])


def compare(first, second):
    first, second = (np.asarray(jax.nn.softmax(x)) for x in (first, second))
    distance = np.sqrt(((first - second) ** 2).sum(-1).mean())
    return distance, (first.argmax(-1) != second.argmax(-1)).mean()


def test_functional_distance_pools_batches_before_the_root():
    a, b, x = mlp(0), mlp(1), examples()[0]
    found = lj.functional_distance(logits, a, b, x, batch_size=4)
    close(found, compare(jax.jit(logits)(a, x), jax.jit(logits)(b, x)))
    assert 0 < found.disagreement < 1


def test_shifted_logits_are_the_same_function():
    apply_fn, x = lambda shift, x: x + shift, examples()[0]
    close(lj.functional_distance(apply_fn, 0.0, 2.0, x), [0, 0])
    close(lj.functional_distance(apply_fn, 0.0, 2.0, x, logits=False), [6, 0])


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_single_output_is_a_classifier_of_two_classes(shape):
    x, score = examples()[0][:, 0], lambda shift, x: (x + shift).reshape(shape)
    distance, disagreement = compare(*(np.stack([0 * x, x + shift], 1) for shift in (0, 1)))
    assert 0 < disagreement < 1
    close(lj.functional_distance(score, 0.0, 1.0, x), [distance, disagreement])
    probability = lambda shift, x: jax.nn.sigmoid(score(shift, x))
    found = lj.functional_distance(probability, 0.0, 1.0, x, logits=False)
    close(found, [distance / np.sqrt(2), disagreement])


def test_a_profile_compares_each_point_with_both_ends():
    a, b, x = mlp(0), mlp(1), examples()[0]
    profile = lj.functional_profile(logits, a, b, x, num=3)
    outputs = [jax.jit(logits)(lj.line(a, b).params_at(alpha), x) for alpha in (0, 0.5, 1)]
    for name, end in {"a": outputs[0], "b": outputs[-1]}.items():
        found = profile[f"distance from {name}"], profile[f"disagreement with {name}"]
        close(np.transpose(found), [compare(point, end) for point in outputs])
