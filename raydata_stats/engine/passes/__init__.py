"""What the engine does for an operator during one pass of its stage."""
