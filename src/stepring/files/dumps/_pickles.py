"""Reads a pickle of plain data. It has no way to run code, and its work is bounded.

`pickle.Unpickler` with no globals is not enough: a few bytes make it allocate gigabytes for its
memo, or hash a tuple that shares its parts for ever.
"""

import itertools
import pickletools

_MOST_OPCODES = 4_000_000  # 2,000 entries with deep stacks have about a million
_MOST_HELD = 300_000
_SCALARS = frozenset(
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg
    and not opcode.stack_before
    and opcode.stack_after
    and opcode.stack_after != [pickletools.anyobject]
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TAKEN = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_MARKED = ("TUPLE", "LIST", "DICT", "APPENDS", "SETITEMS")


def read_pickle(data: bytes) -> object:
    """Tuples come as lists. Raises ValueError."""
    stack: list[object] = []
    marks: list[int] = []
    memo: dict[object, object] = {}
    try:
        for opcode, argument, _ in itertools.islice(pickletools.genops(data), _MOST_OPCODES):
            name = opcode.name
            if name in ("BINGET", "LONG_BINGET"):
                stack.append(memo[argument])
            elif name in _SCALARS:
                stack.append(argument)
            elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name == "MARK":
                marks.append(len(stack))
            elif name in ("EMPTY_LIST", "EMPTY_DICT"):
                stack.append([] if name == "EMPTY_LIST" else {})
            elif name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            elif name in _TAKEN or name in _MARKED:
                _build(name, stack, len(stack) - _TAKEN[name] if name in _TAKEN else marks.pop())
            elif name == "STOP":
                return stack[-1]
            elif name not in ("PROTO", "FRAME"):
                raise ValueError(f"it holds more than plain data ({name}), which no dump does")
            if len(stack) + len(marks) > _MOST_HELD:
                break
    except (LookupError, TypeError, OverflowError):
        raise ValueError("it is a damaged pickle") from None
    raise ValueError("it is larger than any dump")


def _build(name: str, stack: list[object], start: int) -> None:
    items = stack[start:]
    del stack[start:]
    if name.startswith(("TUPLE", "LIST", "DICT")):
        stack.append({} if name == "DICT" else [])
    target = stack[-1]
    if isinstance(target, list):
        target += items
    elif isinstance(target, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            if not (isinstance(key, str) or (isinstance(key, int) and key.bit_length() < 64)):
                raise TypeError
            target[str(key)] = value
    else:
        raise TypeError
