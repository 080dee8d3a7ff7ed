"""Masks, Paillier, noise, the ledger and robust rules. Needs no PyTorch."""
