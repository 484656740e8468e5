"""Lets a bare checkout run the command line as ``python -m benchmarks``."""

from .cli import main

main()
