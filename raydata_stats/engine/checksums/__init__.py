"""Checksums that are the same in every process, by which checkpoints and cache files know their data.

Both store them. So a change to what a checksum covers needs a new format of each, with an upgrade.
"""
