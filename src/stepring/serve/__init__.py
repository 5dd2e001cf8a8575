"""`stepring serve`: receives OTLP into run directories. Nothing here is public."""
