"""Drives a whole federation inside one process."""
