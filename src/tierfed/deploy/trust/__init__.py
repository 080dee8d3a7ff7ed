"""Keys and certificates on disk."""
