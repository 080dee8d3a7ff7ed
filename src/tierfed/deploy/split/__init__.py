"""Split learning over a network: a device runs the first layers, and its edge the rest."""
