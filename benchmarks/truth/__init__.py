"""Checks what the diagnosis says against what is known to be so."""
