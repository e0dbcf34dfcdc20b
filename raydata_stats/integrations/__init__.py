"""PyTorch and its trainers, and watching other loaders."""
