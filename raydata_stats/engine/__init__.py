"""Chunks, the operator contract, measuring, and running a chain in one process."""
