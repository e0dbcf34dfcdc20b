"""Where a stage's time and memory go."""
