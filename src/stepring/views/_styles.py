"""The colours that the terminal's views share."""

from rich.text import Text

SEVERE, NOTABLE = 0.6, 0.3  # a finding of this severity is red; yellow

_STATE_STYLES = {"finished": "green", "running": "cyan", "stopped": "yellow", "failed": "red"}


def styled_state(state: str) -> Text:
    return Text(state, f"bold {_STATE_STYLES.get(state, 'magenta')}")
