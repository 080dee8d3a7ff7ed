"""The job, sums, server optimisers, metrics and events. Needs no PyTorch."""
