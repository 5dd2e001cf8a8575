"""Callbacks that record a framework's training, a module a framework."""
