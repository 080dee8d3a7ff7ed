"""Tables: from files and data frames to encoded rows."""
