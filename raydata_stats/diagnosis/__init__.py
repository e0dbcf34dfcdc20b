"""Which stage is slow, what to change and what that will gain, as numbers worked out from telemetry."""
