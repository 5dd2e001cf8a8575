"""The quick writer of indented JSON gives what the standard one does."""

import json

from hypothesis import example, given
from hypothesis import strategies as st

from stepring.cli._json_text import json_text

TEXT = st.text('{}[],:" \n\\é', max_size=6)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | TEXT
VALUES = st.recursive(
    SCALARS | st.lists(st.dictionaries(TEXT, SCALARS, max_size=3), max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@given(VALUES)
@example({"rows": [{"a": "},\n      {"}, {"b": 1, "c": None}]})
@example([{"a": 1}, {}])
def test_any_value_is_written_as_by_the_standard_library(value):
    assert json_text(value) == json.dumps(value, indent=2)
