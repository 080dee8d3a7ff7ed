"""Federated learning across devices, edges and a cloud."""
