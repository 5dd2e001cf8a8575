"""Seeded PyTorch loops that know their own counts and times, against what `stepring run` reports.

`habits` writes a loop from `parts`, `clock` times it, `running` runs it, and `scoring` judges.
"""
