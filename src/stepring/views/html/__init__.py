"""The report as one offline web page. Private."""

from stepring.views.html._page import write_html

__all__ = ["write_html"]
