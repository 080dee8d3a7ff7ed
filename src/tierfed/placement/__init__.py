"""Task placement: a model that centres train together, and the schedulers that use it."""
