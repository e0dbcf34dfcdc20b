"""A snapshot for people and their tools: text, HTML, TensorBoard events and Prometheus metrics."""
