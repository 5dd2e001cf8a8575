"""The colours that the terminal's views share."""

from rich.text import Text

SEVERE = 0.6  # a finding of this severity is red

_STATE_STYLES = {"finished": "green", "running": "cyan", "stopped": "yellow", "failed": "red"}


def styled_state(state: str) -> Text:
    return Text(state, f"bold {_STATE_STYLES.get(state, 'magenta')}")
