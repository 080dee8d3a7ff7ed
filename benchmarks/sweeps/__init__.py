"""The parts of `sweep.py`. Each takes a scale, and yields names with their costs and their floors."""
