"""The actors that run a pipeline's stages and workers, and the pool that they come from."""
