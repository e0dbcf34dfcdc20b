"""The aggregator as a Ray actor, and the client that calls it."""
