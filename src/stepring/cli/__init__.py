"""The stepring command. Private."""
