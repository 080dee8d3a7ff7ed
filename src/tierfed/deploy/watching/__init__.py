"""Monitoring a server: what it shows of the federation, its metrics, its health and its log."""
