"""Tables: from files and data frames to encoded rows. Only this package and `write` import Polars."""
