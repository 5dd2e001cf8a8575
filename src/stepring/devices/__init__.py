"""Readings of GPUs, network links and the processes of ranks. Private."""
