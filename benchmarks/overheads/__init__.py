"""What a pipeline costs besides its throughput. Each module is a part of `python -m benchmarks.overheads`."""
