"""What is recorded: histograms, the ledger, totals, telemetry and snapshots."""
