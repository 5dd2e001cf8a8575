"""Reads a run directory and works out what happened. Private."""
