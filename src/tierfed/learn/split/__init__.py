"""Split learning: a model cut into parts that different machines train."""
