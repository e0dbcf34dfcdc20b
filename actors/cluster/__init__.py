"""Starting or joining Ray, and finding room on its machines."""
