"""Multinary restricted Boltzmann machines as Flax NNX modules, with real likelihoods."""

from rbm_jax._annealing import Estimate, ais, reverse_ais
from rbm_jax._fit import fit
from rbm_jax._layer import Layer
from rbm_jax._layers import RBM, ConvRBM
from rbm_jax._likelihood import log_likelihood, log_partition, pseudo_log_likelihood
from rbm_jax._loss import contrastive_loss
from rbm_jax._quality import Diversity, diversity, frechet_distance
from rbm_jax._samplers import ContrastiveDivergence, ParallelTempering, PersistentChains, Sampler
from rbm_jax._sheets import filters, sheet
from rbm_jax._stack import Stack
from rbm_jax._storage import load, save
from rbm_jax._units import Bernoulli, Gaussian, Multinary, Unit

__all__ = [
    "RBM",
    "Bernoulli",
    "ContrastiveDivergence",
    "ConvRBM",
    "Diversity",
    "Estimate",
    "Gaussian",
    "Layer",
    "Multinary",
    "ParallelTempering",
    "PersistentChains",
    "Sampler",
    "Stack",
    "Unit",
    "ais",
    "contrastive_loss",
    "diversity",
    "filters",
    "fit",
    "frechet_distance",
    "load",
    "log_likelihood",
    "log_partition",
    "pseudo_log_likelihood",
    "reverse_ais",
    "save",
    "sheet",
]
