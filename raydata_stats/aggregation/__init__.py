"""The aggregator's state, its protocol and its file. Nothing here needs Ray."""
