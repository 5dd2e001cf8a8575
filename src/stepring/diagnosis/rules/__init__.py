"""The YAML language of rules, and the built-in ones."""

from stepring.diagnosis.rules._rules import Rule, RuleSet, load_rules

__all__ = ["Rule", "RuleSet", "load_rules"]
