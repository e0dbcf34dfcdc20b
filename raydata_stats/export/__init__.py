"""Event files, reports and metrics, all made from a snapshot."""
