"""Writes a run out as files, and reads one in. Private."""
