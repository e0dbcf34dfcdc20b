"""A run in the loop's process: supervising actors, collecting and reporting statistics, checkpoints."""
