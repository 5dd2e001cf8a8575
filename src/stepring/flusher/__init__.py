"""The hosts of the flusher thread. Private."""
