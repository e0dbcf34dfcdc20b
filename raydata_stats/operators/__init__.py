"""Transformations, a file for each."""
