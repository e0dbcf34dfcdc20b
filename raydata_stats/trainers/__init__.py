"""Feeding PyTorch and its trainers from a pipeline."""
