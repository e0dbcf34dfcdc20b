"""Blocks, the operator contract, and running and timing stages in one process."""
