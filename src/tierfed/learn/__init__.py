"""Models, the training step and its executors: the only package that imports PyTorch."""
