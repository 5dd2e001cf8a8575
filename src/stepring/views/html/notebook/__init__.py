"""A report in short, for a notebook's cell."""

from stepring.views.html.notebook._summary import render_summary

__all__ = ["render_summary"]
