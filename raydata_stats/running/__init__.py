"""One pass of an iterator, in the consumer's process."""
