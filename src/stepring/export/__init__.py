"""Sends a journal elsewhere. Private."""
