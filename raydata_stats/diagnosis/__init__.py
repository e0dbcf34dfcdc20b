"""Which stage is slow, what to change and what that will gain, worked out from telemetry."""
