"""The operators that have no input."""
