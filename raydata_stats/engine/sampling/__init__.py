"""Finding the line that a thread is on, by looking at its stack now and then."""
