"""Python stacks, with the program's own frames standing out."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from stepring._words import counted
from stepring.model.report import StackGroup, group_title, stack_lines
from stepring.views.html._markup import note, tag

_MOST_GROUPS = 6
_FRAMES_AT_FIRST = 5
_FRAMES_OF_ODDEST, _FRAMES_OF_OTHERS = 40, 12


def stacks(groups: Sequence[StackGroup], *, brief: bool = False) -> list[Element]:
    """The first in short, and all of them folded. With `brief`, only the former."""
    if not groups:
        return []
    first = _group(groups[0], _FRAMES_AT_FIRST)
    if brief or (len(groups) == 1 and len(groups[0].stack) <= _FRAMES_AT_FIRST):
        return [first]
    title = "More frames" if len(groups) == 1 else counted(len(groups), "different stack")
    shown = [_group(groups[0], _FRAMES_OF_ODDEST)]
    shown += [_group(group, _FRAMES_OF_OTHERS) for group in groups[1:_MOST_GROUPS]]
    if len(groups) > _MOST_GROUPS:
        shown.append(note(f"The {_MOST_GROUPS} oddest of {len(groups):,}."))
    return [first, tag("details", tag("summary", tag("span", title)), shown)]


def _group(group: StackGroup, most: int) -> Element:
    lines = (tag("b" if own else "span", text) for text, own in stack_lines(group.stack, most))
    return tag("div.stack", tag("p", group_title(group)), tag("pre", lines))
