"""The rules of a round. No I/O: time is an argument."""
