"""Measuring a script's loaders: those of other libraries, and this package's own."""
