"""Rewrites and placement, as pure functions of a plan."""
