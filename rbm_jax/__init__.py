"""Multinary restricted Boltzmann machines as Flax NNX modules, with real likelihoods."""

from rbm_jax._src.evaluation.ais import Estimate, ais, reverse_ais
from rbm_jax._src.evaluation.likelihood import log_likelihood, log_partition, pseudo_log_likelihood
from rbm_jax._src.evaluation.quality import Diversity, diversity, frechet_distance
from rbm_jax._src.evaluation.sheets import filters, sheet
from rbm_jax._src.io import load, save
from rbm_jax._src.model.base import Layer
from rbm_jax._src.model.layers import RBM, ConvRBM
from rbm_jax._src.model.stack import Stack
from rbm_jax._src.model.units import Bernoulli, Categorical, Gaussian, Multinary, Unit
from rbm_jax._src.sampling.generation import Mixing
from rbm_jax._src.sampling.samplers import (
    AnnealedChains,
    ContrastiveDivergence,
    ExactDraws,
    ParallelTempering,
    PersistentChains,
    Sampler,
)
from rbm_jax._src.training.fit import fit
from rbm_jax._src.training.loss import contrastive_loss

__all__ = [
    "RBM",
    "AnnealedChains",
    "Bernoulli",
    "Categorical",
    "ContrastiveDivergence",
    "ConvRBM",
    "Diversity",
    "Estimate",
    "ExactDraws",
    "Gaussian",
    "Layer",
    "Mixing",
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
