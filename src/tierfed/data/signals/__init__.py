"""Readings over time, cut into windows: from tables, .npz files and WFDB records."""
