"""Benchmarks. `python -m bench --help` lists the parts; docs/performance.md gives the method."""
