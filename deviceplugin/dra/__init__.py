"""The DRA front end."""
