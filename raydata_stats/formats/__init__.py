"""File formats. They turn bytes into blocks, and know no operator."""
