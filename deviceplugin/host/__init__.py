"""Facts in, plans out, no policy."""
