"""Calling a user's function, on this thread or on workers."""
