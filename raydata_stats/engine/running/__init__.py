"""Running the stages of one process."""
