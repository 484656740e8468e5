"""The two published methods for a tanh autoencoder, in plain NumPy and float64.

Weights are matrices (outputs, inputs + 1), as in the papers. Nothing here uses the package.
"""

import numpy as np


def passes(weights, x):
    """Returns each layer's inputs a, pre-activations z, and per-example gradients g."""
    inputs, outputs, hidden = [], [], x
    for w in weights:
        inputs.append(np.hstack([hidden, np.ones((len(x), 1))]))
        outputs.append(inputs[-1] @ w.T)
        hidden = np.tanh(outputs[-1])
    gradients = [2 * (outputs[-1] - x)]
    for w, z in zip(weights[:0:-1], outputs[-2::-1], strict=True):
        gradients.insert(0, gradients[0] @ w[:, :-1] * (1 - np.tanh(z) ** 2))
    return inputs, outputs, gradients


def bfgs(h, s, y):
    left = np.eye(len(s)) - np.outer(s, y) / (s @ y)
    return left @ h @ left.T + np.outer(s, s) / (s @ y)


def from_pairs(start, pairs):
    for s, y in pairs:
        start = bfgs(start, s, y)
    return start


def powell(v, target, product, floor, full):
    if product >= floor * full:
        return v
    theta = (1 - floor) * full / (full - product)
    return theta * v + (1 - theta) * target


def curved(s, y, v):
    return s @ y > 1e-4 * (s @ s) * np.linalg.norm(v)


def kbfgs_2020(weights, warm_batches, batches, rate, damping, l2, memory=None):
    """Yields the weights after each step."""
    root, layers = damping**0.5, range(len(weights))
    warm = [passes(weights, x)[0] for x in warm_batches]
    moment = [np.mean([a[i].T @ a[i] / len(a[i]) for a in warm], 0) for i in layers]
    h_a = [np.linalg.inv(m + root * np.eye(len(m))) for m in moment]
    momentum, pairs = [0 * w for w in weights], [[] for _ in layers]
    s_mean, y_mean = [0] * len(weights), [0] * len(weights)
    for t, x in enumerate(batches):
        a, z, g = passes(weights, x)
        h_g = [from_pairs(np.eye(len(weights[i])), pairs[i][-(memory or 0) :]) for i in layers]
        for i in layers:
            momentum[i] = 0.9 * momentum[i] + 0.1 * (g[i].T @ a[i] / len(x) + l2 * weights[i])
            if t:
                moment[i] = 0.9 * moment[i] + 0.1 * a[i].T @ a[i] / len(x)
        weights = [weights[i] - rate * h_g[i] @ momentum[i] @ h_a[i] for i in layers]
        _, new_z, new_g = passes(weights, x)
        for i in layers:
            s = s_mean[i] = 0.9 * s_mean[i] + 0.1 * (new_z[i] - z[i]).mean(0)
            y = y_mean[i] = 0.9 * y_mean[i] + 0.1 * (new_g[i] - g[i]).mean(0)
            s = powell(s, h_g[i] @ y, s @ y, 0.2, y @ h_g[i] @ y)
            y = powell(y, s, s @ y, root, s @ s)
            if curved(s, y, g[i].mean(0)):
                pairs[i].append((s, y))
            s = h_a[i] @ a[i].mean(0)
            y = moment[i] @ s + root * s
            if curved(s, y, a[i].mean(0)):
                h_a[i] = bfgs(h_a[i], s, y)
        yield weights


def kbfgs_2021(weights, batches, rate, damping, period, decay, shrink):
    """Yields the weights after each step, which a later transformation scales by ``shrink``."""
    root, layers = damping**0.5, range(len(weights))
    h_a = [
        np.linalg.inv(a.T @ a / len(a) + root * np.eye(len(a.T)))
        for a in passes(weights, batches[0])[0]
    ]
    h_g, momentum = [np.eye(len(w)) / root for w in weights], [0 * w for w in weights]
    s_mean, y_mean, previous = [0] * len(weights), [0] * len(weights), None
    for t, x in enumerate(batches):
        a, z, g = passes(weights, x)
        for i in layers if t and t % period == 0 else ():
            _, old_z, old_g = passes(previous, x)
            s = s_mean[i] = 0.9 * s_mean[i] + 0.1 * (z[i] - old_z[i]).mean(0)
            y = y_mean[i] = 0.9 * y_mean[i] + 0.1 * (g[i] - old_g[i]).mean(0)
            s = powell(s, h_g[i] @ y, s @ y, 0.2, y @ h_g[i] @ y)
            h_g[i] = bfgs(h_g[i], s, y + root * s)
            s = h_a[i] @ a[i].mean(0)
            h_a[i] = bfgs(h_a[i], s, a[i].T @ (a[i] @ s) / len(x) + root * s)
        momentum = [0.9 * momentum[i] + g[i].T @ a[i] / len(x) for i in layers]
        steps = [h_g[i] @ momentum[i] @ h_a[i] + decay * weights[i] for i in layers]
        previous, weights = weights, [weights[i] - shrink * rate * steps[i] for i in layers]
        yield weights
