"""What every experiment runs on: the training loop, resuming, timing and reports."""
