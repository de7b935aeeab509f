"""Times dschat beside its peers; see scripts/benchmark/run.py."""
