"""Getting a pipeline, with all that its functions see in the script, to its actors."""
