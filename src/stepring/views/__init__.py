"""Shows a report to a person. Private."""
