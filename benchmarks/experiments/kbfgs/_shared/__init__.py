"""The tasks, optimizers and loops that the K-BFGS experiments share."""
