"""Checksums that are the same in every process, by which checkpoints and cache files know their data.

Both formats store checksums. So a change to what a checksum covers needs a new version of each format, with
an upgrade.
"""
