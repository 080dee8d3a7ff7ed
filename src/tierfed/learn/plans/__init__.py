"""Training without PyTorch. Only `export` imports it; the rest is what a lite device runs."""
