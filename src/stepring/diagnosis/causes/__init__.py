"""Says what a finding's time was lost to. Each cause has a file, `_by_NAME.py`. docs/causes.md."""

from stepring.diagnosis.causes._explanation import Explanation
from stepring.diagnosis.causes._investigator import Investigator
from stepring.diagnosis.causes._registry import CAUSE_SIGNALS

__all__ = ["CAUSE_SIGNALS", "Explanation", "Investigator"]
