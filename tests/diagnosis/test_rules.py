"""Rule files: what they can say, and how a bad or hostile one is refused."""

import json
import math
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from stepring.diagnosis.detectors import SCOPES
from stepring.diagnosis.rules._expression import parse_expression
from stepring.diagnosis.rules._rules import RuleError, load_rules
from stepring.steps._reader import Windowing

DOC = Path(__file__).parents[2] / "docs" / "rules.md"
NAN = math.nan


def load(content, **options):
    Path("mine.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_rules("mine.yaml", **options)


def rule(**keys):
    rules = load(json.dumps({"rules": [{"id": "mine", "when": "true"} | keys]})).rules
    return next(each for each in rules if each.id == keys.get("id", "mine"))


def refusal(action, *arguments, **keys):
    with pytest.raises(RuleError) as caught:
        action(*arguments, **keys)
    message = str(caught.value)
    assert message.startswith("mine.yaml: ")
    assert len(message) < 400
    return message


def value(text):
    return parse_expression(text).evaluate({"two": 2.0, "absent": NAN})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + two * 3 - 4 / 8", 6.5),
        ("-two ** 2 + 7 % 4", -1),
        ("1 < two <= 2 != 3", 1),
        ("1 < two < 2", 0),
        ("two and not false", 1),
        ("0 or two == 3", 0),
        ("5 if two > 3 else 6", 6),
        ("min(3, two, 4) + max(two, 1e1) + abs(-1)", 13),
        ("clip01(two) + clip01(-1) + clip01(0.25)", 1.25),
        ("fillna0(absent) + fillna0(two) + fillna0(1 / 0)", 2),
        ("absent > 1 or two > 1", 1),
        ("absent > 1 and two > 3", 0),
        ("TWO > 1\n  AND True", 1),
    ],
)
def test_an_expression_has_its_value(text, expected):
    assert value(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("1 / 0", "1 % 0", "9 ** 9 ** 9 ** 9", "1e308 * 10", "(-1) ** 0.5", "absent ** 0"),
        *("absent != 1", "not absent", "not absent > 1", "max(1, absent)", "min(absent, 1)"),
        *("clip01(absent)", "1 if absent else 2", "absent and true", "absent or false"),
    ],
)
def test_what_cannot_be_known_is_nan_and_never_holds(text):
    assert math.isnan(value(text))
    assert rule(when=text.replace("absent", "data_s")).apply({}) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("__import__('os').mkdir('made')", "has no meaning"),
        ("exit(1)", "exit() is not one of"),
        ("steps.__class__", "'steps.__class__' is not allowed"),
        ("().__class__.__base__", "is not allowed"),
        ("max(x for x in steps)", "is not allowed"),
        ("max(*steps, 1)", "is not allowed"),
        ("max(1, 2, key=abs)", "is not allowed"),
        ("1 << 99999999999", "is not allowed"),
        ("steps in steps", "is not allowed"),
        ("1j", "is not allowed"),
        ("lambda: 1", "has no meaning"),
        ("1\0", "has no meaning"),
        ("1e999", "too large"),
        ("9" * 900, "too large"),
        ("steps >", "not an expression"),
        ("abs(1, 2)", "one argument"),
        ("min(1)", "two arguments"),
        ("(" * 499 + "1" + ")" * 499, "nest"),
        ("-" * 999 + "1", "nest"),
        ("1" + "**1" * 333, "nest"),
        ("max(" + "1," * 400 + "1)", "200 terms"),
        ("1+" * 100_000 + "1", "1,000 characters"),
    ],
    ids=lambda text: ascii(text)[:30],
)
def test_a_hostile_or_broken_expression_is_refused(text, cause):
    message = refusal(rule, when=text)
    assert "rule 'mine': when: " in message
    assert cause in message
    assert not Path("made").exists()


WORDS = "two absent 0 1e308 -1.5 + - * / % ** ( ) , < == and or not if else max abs"


@settings(max_examples=300)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=7))
def test_any_text_is_refused_or_gives_a_float_that_is_not_infinite(words):
    try:
        expression = parse_expression(" ".join(words))
    except ValueError:
        return
    result = expression.evaluate(dict.fromkeys(expression.names, NAN) | {"two": 2.0})
    assert type(result) is float
    assert not math.isinf(result)


def test_a_rule_gives_its_scores_and_the_metrics_that_it_read():
    mine = rule(
        derived_metrics={"half_s": "data_s / 2", "quarter_s": "half_s / 2"},
        when="quarter_s >= 1",
        adjoining="quarter_s >= 0.5",
        severity_score="data_s",
        confidence=0.75,
        cost_s="steps * quarter_s",
    )
    evidence = {"data_s": 4, "half_s": 2, "quarter_s": 1, "steps": 10}
    assert mine.apply({"data_s": 4, "steps": 10, "ranks": 2}) == (True, 1, 0.75, 10, evidence)
    assert mine.apply({"data_s": 2, "steps": 10}).holds is False
    assert mine.apply({"data_s": 1, "steps": 10}) is None


def test_nothing_negative_or_unknown_reaches_an_outcome():
    mine = rule(severity_score="data_s", confidence="-step_s", cost_s="-steps")
    assert mine.apply({"data_s": NAN, "step_s": math.inf, "steps": 3})[1:] == (
        0,
        0,
        0,
        {"steps": 3},
    )


def test_a_required_metric_may_have_any_name_and_skips_the_rule_when_missing():
    mine = rule(required_metrics=["span_load_s"], when="fillna0(span_load_s) >= 0")
    assert mine.apply({"span_load_s": 0}).evidence == {"span_load_s": 0}
    assert mine.apply({}) is None
    assert mine.apply({"span_load_s": NAN}) is None


def test_a_sentence_shows_each_number_in_its_unit():
    mine = rule(
        scope="input",
        summary="{who}: {data_s}, {data_share}, {data_ratio}, {steps}, {step}, {phase} {{ok}}",
    )
    evidence = mine.apply({"data_s": 0.25, "data_share": 0.5, "data_ratio": 2.44, "steps": 20.0})[4]
    said = mine.summary(evidence | {"who": "{steps}", "step": 1234567})
    assert said == "{steps}: 250 ms, 50%, 2.4x, 20, 1234567, unknown {ok}"
    assert rule(when="data_s > 0").summary({"data_s": 2, "rank": 1}) == "mine: data_s is 2 s."


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"when": "data_shar > 1"}, "did you mean 'data_share'?"),
        ({"when": "stall_s > 1"}, "needs `scope: stall`"),
        ({"when": "steps > 1", "scope": "hang"}, "this rule's is hang"),
        ({"when": None}, "no `when`"),
        ({"when": ["true"]}, "must be text"),
        ({"severity": 1}, "did you mean 'severity_score'?"),
        ({"scope": "stragler"}, "did you mean 'straggler'?"),
        ({"pattern": "random"}, "fixed, rotating"),
        ({"priority": "high"}, "not a whole number"),
        ({"enabled": "maybe"}, "true, false"),
        ({"fact_type": "\x1b[2J"}, "fact_type: a name is"),
        ({"opportunity_tags": {"a": 1}}, "must be a list"),
        ({"derived_metrics": {"a": "b", "b": "1"}}, "derived_metrics: a: 'b' is not a metric"),
        ({"derived_metrics": {"steps": "1"}}, "already has a meaning"),
        ({"summary": "{who.__class__}"}, "only a name"),
        ({"summary": "{steps:>999999999}"}, "only a name"),
        ({"advice": "{hots}"}, "did you mean 'host'?"),
    ],
)
def test_a_bad_rule_is_refused_with_its_file_id_and_cause(keys, cause):
    message = refusal(rule, **keys)
    assert message.startswith("mine.yaml: rule 'mine': ")
    assert cause in message


BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30)
)
LONG_RULE = {"when": f"max({'1,' * 190}1)"}


@pytest.mark.parametrize("parser", ["libyaml", "python"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("#" * (1 << 20) + "\n", "over 1 MiB"),
        (BOMB, "aliases"),
        ("rules: &a [*a]", "names nothing complete"),
        ("[" * 500_000, "nest"),
        ("rules: !!python/object/apply:os.mkdir [made]", "tags"),
        ("rules:\n- id: a\n  when: 1\n  When: 2", "line 4: 'When' is given twice in rule 'a'"),
        ("rules: [{id: a, when: 1}, {id: A, when: 1}]", "same id"),
        ("rules: [{when: 1}]", "rule number 1: id: a name is needed"),
        ("rules:\n- id: a\n  summary: {who} is slow", "begins with { in quotes"),
        ("rules:\n\t- id: a", "line 2: not YAML"),
        ("rules:\n\t- id: a", "not tabs"),
        ("rules: []\n---\nrules: []", "second document"),
        ("- id: a", "must be a mapping"),
        ("rule: []", "did you mean 'rules'?"),
        ("window: {steps: 0}", "auto, epoch, or 1 to"),
        ("window: {grace_s: nan}", "grace_s: 'nan' is not a number"),
        (b"rules: [] # caf\xe9 ", "UTF-8"),
    ],
    ids=lambda text: ascii(text)[:30],
)
def test_a_bad_file_is_refused_with_its_cause(content, cause, parser, monkeypatch):
    if parser == "python":
        monkeypatch.delattr(yaml, "CSafeLoader", raising=False)
    assert cause in refusal(load, content)
    assert not Path("made").exists()


def test_the_work_that_a_file_can_ask_for_is_bounded():
    def many(count, keys):
        return json.dumps({"rules": [{"id": f"r{n}"} | keys for n in range(count)]})

    assert "at most 200" in refusal(load, many(201, {"when": 1}))
    assert "terms in all" in refusal(load, many(150, LONG_RULE))


def test_a_missing_file_is_named():
    assert "No such file" in refusal(load_rules, "mine.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(encoding):
    text = "\r\nRules:\r\n- &a {ID: a, Scope: Stall, When: Stall_S > 1, rule_version: 1.10}\r\n"
    rules = load((text + "\r\n- {<<: *a, id: b}\r\n").encode(encoding)).rules
    mine = [each for each in rules if each.id in ("a", "b")]
    assert [(each.scope.name, each.version) for each in mine] == [("stall", "1.10")] * 2
    assert all(each.apply({"stall_s": 2}).holds for each in mine)


def test_a_file_changes_or_turns_off_built_in_rules_for_its_own_load_only():
    before = load_rules().rules
    changed, off = before[-1], before[0]
    rules = load(
        f"rules: [{{id: {changed.id}, priority: 99999}}, {{id: {off.id}, enabled: false}}]"
    ).rules
    assert [each.id for each in rules] == [changed.id, *(each.id for each in before[1:-1])]
    assert (rules[0].scope, rules[0].tags) == (changed.scope, changed.tags)
    assert rules[0].summary({}) == changed.summary({})
    assert load_rules().rules == load("# nothing yet\n").rules == before
    assert f"did you mean '{off.id}'?" in refusal(load, f"rules: [{{id: {off.id}x, enabled: no}}]")


def test_a_rule_suppresses_another_by_tag_type_or_id():
    other = rule(id="other", fact_type="kind", opportunity_tags=["tag"])
    removed = [rule(suppresses_tags=name).removes(other) for name in ("tag", "kind", "other", "x")]
    assert removed == [True, True, True, False]


def test_the_window_argument_overrides_the_files():
    text = "window: {steps: epoch, warmup: 0, grace_s: 2.5}"
    assert load(text).windowing == Windowing(None, True, 0, 2.5)
    assert load(text, window=50).windowing == Windowing(50, False, 0, 2.5)
    assert load(text, window="AUTO").windowing == Windowing(None, False, 0, 2.5)
    with pytest.raises(RuleError, match="not '-5'"):
        load_rules(window=-5)


def test_the_manual_lists_every_metric_and_built_in_rule_and_its_examples_load():
    text = DOC.read_text()
    listed = set(re.findall(r"^\| `(\w+)` \| `(\w+)` \|", text.split("## Metrics")[1], re.M))
    assert listed == {(scope.name, name) for scope in SCOPES.values() for name in scope.metrics}
    assert [each.id for each in load_rules().rules if f"`{each.id}`" not in text] == []
    examples = re.findall(r"```yaml\n(.*?)```", text, re.S)
    assert examples
    for example in examples:
        assert load(example) != load_rules()


def test_bucket_and_overall_go_with_the_type_and_not_with_the_id(tmp_path):
    (tmp_path / "rules.yaml").write_text(
        "rules: [{id: compute_bound, fact_type: fine}, {id: mine, fact_type: input_bound, when: 1}]"
    )
    rules = {rule.id: rule for rule in load_rules(tmp_path / "rules.yaml").rules}
    assert (rules["compute_bound"].overall, rules["compute_bound"].bucket) == (False, None)
    assert rules["mine"].bucket == "input"
