"""What a measured script's Python runs as it starts."""
