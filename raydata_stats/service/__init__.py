"""The aggregator without Ray: what answers its calls, and a client's side of them."""
