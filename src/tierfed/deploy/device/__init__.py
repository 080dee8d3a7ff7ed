"""The device's agent. It only dials out, and needs no PyTorch."""
