"""A stage's output as a stream of chunks: sizing, buffering, reading ahead and replaying."""
