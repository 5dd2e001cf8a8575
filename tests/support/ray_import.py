"""Import this before Ray.

`import ray` imports amdsmi if it is installed, as it is for the AMD tests. Without ROCm that raises
KeyError, and Ray expects only ImportError.
"""

import sys

import pytest

with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "amdsmi", None)
    import ray  # noqa: F401
