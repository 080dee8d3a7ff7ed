"""Where a server keeps its state: SQLite or PostgreSQL, and a folder or S3."""
