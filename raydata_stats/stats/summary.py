"""TensorBoard's `Summary` message."""

from raydata_stats.stats.snapshot import Snapshot


def encode_summary(snapshot: Snapshot) -> bytes:
    """The snapshot's histograms and scalars, each sorted by name. Counters are no part of a Summary."""
    from tensorboard.compat.proto.summary_pb2 import Summary  # only processes that are asked for one need it

    summary = Summary()
    for name, histogram in sorted(snapshot.histograms.items()):
        histo = summary.value.add(tag=name).histo
        histo.min, histo.max, histo.num = histogram.min, histogram.max, histogram.count
        histo.sum, histo.sum_squares = histogram.sum, histogram.sum_squares
        limits, counts = histogram.buckets()
        histo.bucket_limit.extend(limits)
        histo.bucket.extend(counts)
    for name, value in sorted(snapshot.scalars.items()):
        summary.value.add(tag=name, simple_value=value)
    return bytes(summary.SerializeToString())
