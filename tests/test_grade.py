import json
import subprocess
import sys

import pytest
from test_data import SHARED, chat, needs_shared

import twogrpo

REPLY = [{"role": "assistant", "content": "4"}, {"role": "user", "content": "5"}]


def rewards(rows, **settings):
    return [line["reward"] for line in twogrpo.grade(rows, **settings)]


def test_every_row_gets_a_line_in_order(caplog):
    reply = [*chat("Not 3?"), {"role": "assistant", "content": r"\boxed{4}"}]
    rows = [
        {"problem": "2 + 2?", "answer": 4.0, "completion": r"\boxed{4}"},
        {"prompt": chat("2 + 2?"), "reward_model": {"ground_truth": "4"}, "completion": reply},
        {"Answer": "4", "Completion": ""},
        {"question": "2 + 2?", "completion": "4"},
        {"question": "2 + 2?", "answer": "4", "completion": None},
        {"answer": "4", "completion": "So far I have 4", "finish_reason": "length"},
        {},
    ]
    assert rewards(rows) == [1, 1, 0, None, None, 0, None]
    assert (
        "no usable answer or tests in 2 rows (row 4, 7)" in caplog.text
        and "no completion in 1 rows (row 5)" in caplog.text
    )


MBPP = {"text": "Double it.", "test_list": ["assert f(1) == 2", "assert f(2) == 4"]}


def test_each_row_gets_the_reward_that_suits_it():
    rows = [
        {**MBPP, "completion": "```python\ndef f(x):\n    return 2 * x\n```"},
        {"test_list": MBPP["test_list"], "completion": "def f(x):\n    return 2"},
        {"answer": "4", "completion": "4"},
    ]
    assert rewards(rows) == [1, 0, 1]
    assert rewards(rows, reward="code") == [1, 0, None]
    with pytest.raises(twogrpo.UserError, match="holds code tests"):
        rewards(rows[:2], reward="math")
    with pytest.raises(twogrpo.UserError, match="holds no code tests"):
        rewards(rows[2:], reward="code")


def test_labels_need_a_reward_by_name():
    rows = [{"answer": "billing", "completion": text} for text in ("Billing.", "sales")]
    assert rewards(rows, reward="exact") == rewards(rows, reward="math") == [1, 0]
    with pytest.raises(twogrpo.UserError, match="--reward exact"):
        rewards(rows)


def test_a_row_that_the_json_reward_cannot_use_is_named(caplog):
    rows = [{"answer": answer, "completion": '{"a": 1, "b": 3}'} for answer in ('{"a": 1, "b": 2}', "billing")]
    assert rewards(rows, reward="json") == [0.5, None]
    assert "no usable answer or tests in 1 rows (row 2)" in caplog.text


@needs_shared
def test_mixed_layouts_of_code():
    path = SHARED.parent / "cases/code.jsonl"
    rows = [row for row in map(json.loads, path.read_text().splitlines()) if row["correct"]]
    assert rewards(rows) == [1] * 9


def test_a_users_reward_needs_no_answer(caplog):
    def long(completions, **_):
        return [len(text) or None for text in completions]

    assert rewards([{"out": {"text": "abc"}}, {"out": {"text": ""}}], reward=long, completion_column="out.text") == [
        3,
        None,
    ]
    assert "no score from the reward in 1 rows (row 2)" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "4", "response": "4"}, "--completion-column"),
        ({"right": "4", "completion": "4"}, "--answer-column"),
        ({"answer": "4", "completion": ["4", "5"]}, "row 1: .* one completion to a row"),
    ],
)
def test_a_file_with_nothing_to_grade_is_an_error(row, message):
    with pytest.raises(twogrpo.UserError, match=message):
        twogrpo.grade([row])


def test_the_command_needs_no_heavy_library(tmp_path):
    (tmp_path / "rows.csv").write_text("answer,completion\n007,The answer is 7\n1/2,Answer: 2\n" + f'4,"{REPLY}"')
    script = (
        "import sys, twogrpo.cli as c; c.main(['grade', 'rows.csv', '--reward', 'math']);"
        "assert not {'torch', 'datasets', 'pandas', 'pyarrow'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True)
    assert list(map(json.loads, done.stdout.splitlines())) == [
        {"row": 2, "reward": 1},
        {"row": 3, "reward": 0},
        {"row": 4, "reward": 1},
    ]


def test_a_completion_is_never_its_own_right_answer():
    rows = [{"answer": "5", "ground_truth": "4"}, {"answer": "4", "ground_truth": "4"}, {"answer": "5"}]
    assert rewards(rows, completion_column="answer") == [0, 1, None]
    reply = [*chat("2 + 2?"), {"role": "assistant", "content": "5"}]
    assert rewards([{"messages": reply, "gold": "4"}, {"messages": reply}], completion_column="messages") == [0, None]
