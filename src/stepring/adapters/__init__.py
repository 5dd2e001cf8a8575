"""Turns a framework's hooks into calls of the step machine, a folder a framework."""
