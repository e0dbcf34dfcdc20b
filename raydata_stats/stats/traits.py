"""What placement and the diagnosis need to know about an operator."""

from enum import StrEnum


class Trait(StrEnum):
    """An operator lists those that it has as `traits`. Most have none. Telemetry stores the values."""

    PREFETCHES = "prefetches"
    """The stage does no work of its own, and only keeps a buffer that another thread fills from its input."""
    RUNS_DOWNSTREAM = "runs_downstream"
    """The stage runs in the process that takes its elements."""
    PARALLEL_CALLS = "parallel_calls"
    """Given `num_parallel_calls`, it calls its function on that many threads or actors."""
    PARALLEL_READS = "parallel_reads"
    """Given `num_parallel_reads`, it reads that many files at once."""
    PARALLEL_DATASETS = "parallel_datasets"
    """Given `num_parallel_calls`, it runs that many inner datasets at once, up to its `cycle_length`."""
    SHUFFLES = "shuffles"
    """The stage fills a buffer before its first element, then takes one element for each that it gives."""
    BATCHES = "batches"
    """Each of its elements is a batch of those that it takes."""
    FILTERS = "filters"
    """The stage drops the elements that a function rejects."""
    CACHES = "caches"
    """The stage keeps its first pass, and serves later passes from that."""
    UNCACHEABLE = "uncacheable"
    """A cache after it would freeze what should vary, or hold the same elements several times."""
