"""Experiments, timings and the `lossax` command. Installed as ``lossax_benchmarks``."""
