"""The split methods in one process."""
