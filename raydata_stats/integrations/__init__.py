"""PyTorch, and watching other loaders."""
