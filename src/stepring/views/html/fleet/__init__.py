"""A folder of runs as one offline web page."""

from stepring.views.html.fleet._page import write_fleet_html

__all__ = ["write_fleet_html"]
