"""Seeded runs of up to hundreds of millions of events. `python -m benchmarks.large` writes one."""
