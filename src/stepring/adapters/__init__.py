"""Turns a framework's hooks into calls of the step machine, a folder a framework."""

from stepring.adapters._patches import Patches as Patches  # private
