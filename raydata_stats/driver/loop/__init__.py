"""Measuring the loop: each thread that takes batches has one timeline, whichever loaders gave them."""
