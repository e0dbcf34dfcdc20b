"""Carrying calls and chunks between processes."""
