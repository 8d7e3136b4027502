"""The exact and json rewards, and which answers the math reward refuses."""

import json
import time

import pytest
from test_data import SHARED, needs_shared

import twogrpo
from twogrpo.config.rewards import GradingSettings
from twogrpo.errors import UserError
from twogrpo.rewards import Grader, is_plainly_not_math, literal_answer, make_grader, normalize_label
from twogrpo.types import Group, Problem, Rollout


def problems(*answers, reward=None):
    return [Problem("Q", answer, {}, "rows.csv", row, reward=reward) for row, answer in enumerate(answers, 1)]


def score(reward, answer, text, finish="stop"):
    rollout = Rollout([], [], finish, text)
    with Grader([reward]) as grader:
        grader.grade([Group(*problems(answer), [], [rollout])])
    return rollout.reward


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("Billing", [" billing\n", "BILLING.", "**Billing**.", '"billing."', "`billing`", "“Billing”"], ["bill", ""]),
        ("billing", ["<think>sales?</think>\nbilling", "<answer> billing </answer>"], ["<think>billing", "billing?"]),
        ("billing", [], ["billing or sales", "sales\nbilling", "not billing", '"billing" "sales"', "billing billing"]),
        ("Tech support", ["tech \xa0 support", "tech\nsupport", "\ufefftech support"], ["tech", "techsupport"]),
        ("a, b", ["A,B", "a , b"], ["b, a", "a b"]),
        ("Café", ["CAFE\u0301"], ["cafe"]),
        ("Straße", ["STRASSE"], []),
        ("P1", ["\uff30\uff11\u3002"], ["P 1", "P¹"]),
        ("C++", ["c++."], ["C", "C#"]),
        ("-1.5", ["-1.5."], ["1.5", "-15"]),
        ("*", ["*", '"*"'], ["", "."]),
    ],
)
def test_exact(answer, right, wrong):
    assert [score("exact", answer, text) for text in right + wrong] == [1] * len(right) + [0] * len(wrong)
    assert {normalize_label(text) for text in right if "</think>" not in text} <= {normalize_label(answer)}


ORDER = {"id": "007", "total": "12.50", "paid": "TRUE", "to": {"city": "Oslo", "note": ""}}
GOOD = '{"to": {"note": null, "city": " oslo"}, "paid": true, "total": 12.5, "id": "007"}'


@pytest.mark.parametrize(
    ("text", "credit"),
    [
        (json.dumps(ORDER), 1),
        (GOOD, 1),
        (f"<think>{{hm}}</think>Here it is:\n```json\n{GOOD}\n```", 1),
        (GOOD.replace('"007"', "7"), 0.8),
        (GOOD.replace("true", "1"), 0.8),
        (GOOD.replace('" oslo"', '["Oslo", "Bergen"]'), 0.8),
        (GOOD.replace('"id"', '"ID"'), 0.8),
        (GOOD.replace('"id"', '"ID": 8, "id"'), 5 / 6),
        ('{"total": 1.25e1}', 0.2),
        ('{"to": {"city": "Oslo"}}', 0.2),
        ('{"to.city": "Oslo"}', 0),
        (GOOD.replace('"id"', '"id": "008", "id"'), 0),
        (f"{GOOD} or {GOOD.replace('007', '008')}", 0),
        (f"```json\n{{}}\n```\n```json\n{GOOD}\n```", 0),
        (f"[{GOOD}]", 0),
        (GOOD[:-1], 0),
        (GOOD.replace("12.5", "NaN"), 0),
        (GOOD.replace("12.5", "1e" + "9" * 30), 0),
        (f"<think>{GOOD}", 0),
        ("{}", 0),
        ("", 0),
    ],
)
def test_json(text, credit):
    assert score("json", json.dumps(ORDER), text) == credit


@pytest.mark.parametrize(
    ("cell", "right", "wrong"),
    [("1,250.50", 1250.5, 1.25), ("1,250", 1250, 1.25), ("12,5", 12.5, 125), ("\uff12", 2, 3)],
)
def test_numbers_as_spreadsheets_write_them(cell, right, wrong):
    assert [score("json", json.dumps({"n": cell}), json.dumps({"n": n})) for n in (right, wrong)] == [1, 0]


def test_a_list_is_one_field_in_order():
    answer = '{"items": [{"n": 1}, "b"], "none": [], "big": 12345678901234567890}'
    assert score("json", answer, '{"items": [{"n": "1"}, "B"], "none": [], "big": 12345678901234567890}') == 1
    assert score("json", answer, '{"items": ["b", {"n": 1}], "none": [], "big": 12345678901234567891}') == 1 / 3
    assert score("json", answer, '{"items": [{"n": 1}, "b", "c"], "none": {}}') == 0


@pytest.mark.parametrize(("reward", "answer"), [("exact", "billing"), ("json", '{"a": 1}')])
def test_cut_off_deep_and_huge_completions_earn_nothing(reward, answer):
    assert score(reward, answer, answer, "length") == 0
    deep = ['{"a":' * n + "1" + "}" * n for n in (40, 400, 10**5)] + ['{"a":' + "[" * 400 + "]" * 400 + "}"]
    start = time.process_time()
    for text in [*deep, "*" * 10**5, '" ' * 10**5, "{" * 10**5, '{"a": ' + "9" * 10**5 + "}"]:
        assert score(reward, answer, text) == 0
    assert time.process_time() - start < 3


def test_the_literal_answer_earns_full_credit():
    [label], [order] = problems("Tech support"), problems(json.dumps(ORDER), reward="json")
    assert score("exact", label.answer, literal_answer(label, [len, "exact"])) == 1
    assert score("json", order.answer, literal_answer(order, [])) == 1
    assert literal_answer(label, ["math", len]) is literal_answer(label, ["json"]) is None


def test_unusable_answers_are_named_before_training():
    rows = problems('{"a": 1}', "billing", "{}", '{"a": 1, "a": 2}', "[1]", None)
    with pytest.raises(UserError, match=r"rows\.csv, row 2, 3, 4, 5, 6: the json reward .* row 2 has 'billing'"):
        make_grader(GradingSettings(reward="json"), rows)
    with pytest.raises(UserError, match="row 6: the exact reward needs an answer"):
        make_grader(GradingSettings(reward="exact"), rows)


def test_what_is_plainly_not_math():
    labels = ["billing", "Tech support", "card_lost", "LABEL_0", "Bug (UI)", "positive", "退款", "Жалоба", '{"a": 1}']
    math = ["yes", "No", "True", "C", "(B)", "ACD", r"\text{east}", "5 apples", "xyz", "sqrt(2)", "{1, 2}", "x and y"]
    assert [answer for answer in [*labels, *math, None] if is_plainly_not_math(answer)] == labels


def test_the_math_reward_refuses_a_data_set_of_labels():
    settings = GradingSettings(reward="math")
    make_grader(settings, problems("4", "Evelyn", "x+1")).close()
    with pytest.raises(UserError, match=r"2 of 3 answers .*'billing' in row 2.*--reward exact.*--reward json"):
        make_grader(settings, problems(*"123456"), problems("4", "billing", "sales"))


@needs_shared
@pytest.mark.parametrize("name", ["math500", "minerva", "olympiad", "geometry3k"])
def test_benchmarks_are_math(name):
    answers = [row["answer"] for row in twogrpo.data(name, data_dir=SHARED)]
    assert sum(map(is_plainly_not_math, answers)) < 0.01 * len(answers)
