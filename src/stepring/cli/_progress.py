"""The progress bar of slow commands."""

from rich.console import Console
from rich.progress import Progress


def progress_bar() -> Progress:
    """On standard error, only in a terminal, and gone when it is done."""
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)
