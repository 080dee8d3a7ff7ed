"""What an update or a finished model gives away about the rows behind it."""
