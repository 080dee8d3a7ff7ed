"""Readers, the schema, scaling and partitions."""
