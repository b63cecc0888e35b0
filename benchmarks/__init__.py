"""Times mlestat beside its peers: `python -m benchmarks --help`."""
