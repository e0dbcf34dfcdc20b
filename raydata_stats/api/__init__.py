"""What users call. The package exports these names."""
