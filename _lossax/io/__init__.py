"""Storage: paths and atomic writes, checked tensor files, checkpoints, and safe resuming."""
