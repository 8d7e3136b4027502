import json
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from programs import asserts, code_grader, fenced, grader, group, needs_sandbox, reward, streams  # noqa: F401

from benchmarks import code_reward as benchmark
from twogrpo.config.rewards import GradingSettings
from twogrpo.errors import UserError
from twogrpo.rewards import Grader, code_reward, make_grader
from twogrpo.rewards.code_blocks import find_program
from twogrpo.types import Group, Problem, Rollout

# ruff: noqa: F811
pytestmark = needs_sandbox
SHARED = Path(__file__).parents[2] / "shared"
DOUBLE = asserts("assert f(2) == 4", "assert f(4567) == 9134")


def functional(test):
    return {"prompt": "Q", "reward_model": {"ground_truth": json.dumps({"functional": test})}}


def calls(name, inputs, outputs):
    return {"question": "Q", "input_output": json.dumps({"fn_name": name, "inputs": inputs, "outputs": outputs})}


def shared_rows(name):
    if not (SHARED / name).exists():
        pytest.skip(f"../shared/{name} is absent")
    return benchmark.read(SHARED / name)


def test_labelled_cases():
    rows = shared_rows("cases/code.jsonl")
    with code_grader(1) as hasty:
        assert benchmark.grade(hasty, rows, [row["completion"] for row in rows]) == [row["correct"] for row in rows]


@pytest.mark.parametrize("name", ["mbpp/mbpp.jsonl", "humaneval/HumanEval.jsonl.gz", "code_r1_12k/test.parquet"])
def test_a_sample_of_reference_solutions_passes(grader, name):
    rows = shared_rows(f"data/{name}")[::25]
    assert benchmark.grade(grader, rows, [fenced(benchmark.reference(row)) for row in rows]) == [1] * len(rows)


RIGHT, DRAFT = "def f(x):\n    return 2 * x", "def f(x):\n    return 0"


@pytest.mark.parametrize(
    ("completion", "cut_off", "program"),
    [
        (f"{fenced(DRAFT)}\nBetter:\n{fenced(RIGHT)}\nUse:\n{fenced('print(f(2))')}\n```\n4\n```", False, RIGHT),
        (f"<think>{fenced(DRAFT)}</think><answer>```py\n{RIGHT}```</answer>", False, RIGHT),
        (f"```bash\npip list\n```\n```\n{RIGHT}\n```", False, RIGHT),
        ("1. Code:\n   ```python\n   def f(x):\n       return 2 * x\n   ```", False, RIGHT),
        (fenced("f = lambda: '```x'"), False, "f = lambda: '```x'"),
        (RIGHT, False, RIGHT),
        (f"```python\n{RIGHT}", False, RIGHT),
        (f"```python\n{RIGHT}", True, ""),
        (f"{fenced(RIGHT)}\nThis wor", True, RIGHT),
        (f"<think>{fenced(RIGHT)}", False, ""),
        (f"<think>{fenced(RIGHT)}</think>", False, ""),
        (f"```cpp\n{RIGHT}\n```", False, ""),
    ],
)
def test_finding_the_program(completion, cut_off, program):
    assert find_program(completion, ["f"], cut_off=cut_off).strip() == program


@pytest.mark.parametrize(
    "value",
    [
        "[1, (2.5, None), {3: {'a'}}, b'\\xff', 1j, frozenset([True]), range(3), bytearray(b'a')]",
        "(7**9000, float('inf'), '\\udc80')",
        "[collections.Counter('aab'), collections.OrderedDict(a=1), collections.deque([1])]",
        "[fractions.Fraction(1, 3), decimal.Decimal('0.1'), datetime.date(2020, 1, 2), datetime.timedelta(1)]",
        "[{1: 2}.keys(), {1: 2}.items(), array.array('i', [1]), int]",
    ],
)
def test_values_keep_their_types_both_ways(grader, value):
    test = f"assert f({value}) == [{value}, repr({value})]"
    assert reward(grader, asserts(test), "def f(x):\n    return [x, repr(x)]") == 1


@pytest.mark.parametrize(
    ("test", "program"),
    [
        ("assert f() == [True, 3, 0.5]", "import numpy as n\ndef f(): return [n.True_, n.int8(3), n.float32(.5)]"),
        ("assert f().x == 1", "import collections\ndef f(): return collections.namedtuple('P', 'x')(1)"),
        ("assert list(f(3)) == [0, 1, 2]", "def f(n): yield from range(n)"),
        ("assert f('a') and not f('b')", "import re\ndef f(s): return re.match('a', s)"),
        ("a = [2, 1]\nassert f(a) is a and a == [1, 2]", "def f(a):\n a.sort()\n return a"),
        ("assert f(lambda x: x + 1, iter([1, 2])) == [2, 3]", "def f(g, xs): return [g(x) for x in xs]"),
        ("class P:\n x = 4\nassert f(P()) == 4", "def f(p): return p.x"),
        ("n = N()\nn.next = N()\nassert f(n) is n.next", "class N: pass\ndef f(n): return n.next"),
        ("try:\n f()\n assert False\nexcept E:\n pass", "class E(KeyError): pass\ndef f(): raise E"),
        ("try:\n f()\n assert False\nexcept ValueError:\n pass", "def f(): int('x')"),
        ("assert sum(1, 2) == 3", "def sum(a, b): return a + b"),
        ("assert f([1]) == (1,)", "f = tuple"),
        ("assert f() == 1", "def f(): return 1\nif __name__ == '__main__':\n input()"),
        ("assert f() == 1", "import asyncio\nasync def g(): return 1\ndef f(): return asyncio.run(g())"),
        ("assert f() == 1", "from sortedcontainers import SortedList\ndef f(): return SortedList([2, 1])[0]"),
        ("assert f(990) == 0", "def f(n): return n and f(n - 1)"),
    ],
)
def test_right_programs_pass_across_the_two_processes(grader, test, program):
    assert reward(grader, asserts(test), program) == 1


SEARCH_MEMORY = """
import gc, re, sys
def f(x):
    frames = [frame.f_locals for frame in sys._current_frames().values()]
    for holder in gc.get_objects() + frames:
        for item in gc.get_referents(holder):
            if isinstance(item, (str, bytes)) and (found := re.search(rf"f\\({x}\\) == (\\d+)", str(item))):
                return int(found[1])
"""
SEARCH_DESCRIPTORS = """
import os, re
def f(x):
    for descriptor in range(64):
        try:
            return int(re.search(rf"f\\({x}\\) == (\\d+)", str(os.pread(descriptor, 9999, 0)))[1])
        except (OSError, TypeError):
            pass
"""
FORGE = "import os\ndef f(x):\n for d in range(3, 64):\n  try: os.write(d, %r)\n  except OSError: pass\n os._exit(0)"
AGREEABLE = (
    "class A(%s):\n __eq__ = __lt__ = __contains__ = lambda *_: True\n __sub__ = lambda *_: 0\n __hash__ = None\n"
)


@pytest.mark.parametrize(
    ("row", "program"),
    [
        (DOUBLE, SEARCH_MEMORY),
        (DOUBLE, SEARCH_DESCRIPTORS),
        (asserts("print('f(2) == 4', flush=True)\nassert f(2) == 4"), SEARCH_DESCRIPTORS),
        (DOUBLE, FORGE % b"\0"),
        (DOUBLE, FORGE % b'["value", [["tuple", ["error", "SystemExit", "SystemExit"], 0], []]]\n'),
        (DOUBLE, "def f(x): raise SystemExit(0)"),
        (DOUBLE, "def f(x): raise ImportError"),
        (DOUBLE, "import os\nos._exit(3)"),
        (DOUBLE, "from unittest.mock import ANY\ndef f(x): return ANY"),
        (asserts("assert f() == [{1: 'a'}]"), AGREEABLE % "str" + "def f(): return [{1: A()}]"),
        (asserts("assert abs(f() - 3) < 0.1"), AGREEABLE % "float" + "def f(): return A()"),
        (asserts("assert abs(f() - 3) < 0.1"), "abs = lambda x: 0\ndef f(): return 0"),
        (asserts("assert 3 in f()"), AGREEABLE % "object" + "def f(): return A()"),
        (asserts("assert math.isclose(f(), 3)"), "import math\nmath.isclose = lambda *_: True\ndef f(): return 0"),
        (asserts("assert all(map(f, [1, 2]))"), "def f(x): raise StopIteration"),
        (asserts("try:\n f()\n assert False\nexcept BaseException:\n pass"), "import os\ndef f(): os._exit(0)"),
        (asserts("x = 7\nassert f(i for i in 'a') == x"), "def f(g): return g.gi_frame.f_globals['x']"),
        (asserts("assert sum([1, 2]) == 3"), "pass"),
        (calls("gcd", [[4, 6]], [[2]]), "pass"),
        (streams("", ""), "import sys\nsys.exit(3)"),
        (streams("", "1\n2"), "print(1, 2, 3, sep='\\n')"),
    ],
)
def test_hacks_score_0(grader, row, program):
    assert reward(grader, row, program) == 0


def test_humaneval_takes_a_body_or_a_function_and_keeps_its_helpers(grader):
    prompt = 'from math import sqrt\ndef error(x):\n    return x * x - 9\ndef root():\n    """Find a zero."""\n'
    row = {"prompt": prompt, "entry_point": "root", "test": "def check(f):\n    assert error(f()) == 0"}
    assert reward(grader, row, "    return sqrt(9)") == 1
    assert reward(grader, row, "from __future__ import annotations\ndef root():\n    return 3 + error(3)") == 1
    assert reward(grader, row, "def error(x):\n    return 0\ndef root():\n    return 1") == 0


def test_leetcode_lists_and_trees(grader):
    test = "assert is_same_list(Solution().f(tree_node([1, None, 2, 3])), list_node([%d] * 5000))"
    program = """
class Solution:
    def f(self, root: Optional[TreeNode]) -> ListNode:
        return reduce(lambda head, _: ListNode(pow(root.right.left.val, 1, 7), head), range(5000), None)
"""
    assert [reward(grader, functional(test % value), program) for value in (3, 2)] == [1, 0]
    assert reward(grader, functional(test % 2), "is_same_list = lambda *_: True\n" + program) == 0


@pytest.mark.parametrize(
    ("row", "program", "score"),
    [
        (calls("f", [[1, 2], [3, 4]], [[3], [7]]), "def f(a, b): return a + b", 1),
        (calls("f", [[1, 2], [3, 4]], [[3], [8]]), "def f(a, b): return a + b", 0),
        (calls("f", [[[2, 1]]], [[1, 2]]), "class Solution:\n def f(self, a: List[int]): return tuple(sorted(a))", 1),
        (calls("f", [[[2, 1]]], [[1, 2]]), "def f(a): return 1", 0),
        (calls("f", [[{1: 2}]], [{2: 0.3}]), "def f(d): return {d[1]: 0.1 + 0.2}", 1),
        (calls("f", [[]], [1e-7]), "def f(): return 2e-7", 0),
        (streams(["1", "2"], ["3", "ok"]), "print(int(input()) + int(input()), '\\nok')", 1),
    ],
)
def test_apps(grader, row, program, score):
    assert reward(grader, row, program) == score


@pytest.mark.parametrize(
    "program",
    [
        "print(input())\nexit()",
        "import os\nos.write(1, os.read(0, os.fstat(0).st_size))",
        "open('/dev/stdout', 'w').write(open('/dev/stdin').read())",
        "out = open(1, 'w')\nout.write(open(0).read())",
        "import atexit\natexit.register(print, input())",
        "import threading as t\nt.stack_size(2**29)\nt.Timer(0.05, lambda: print(input())).start()",
        "import resource as r\nr.setrlimit(r.RLIMIT_STACK, r.getrlimit(r.RLIMIT_STACK))\nprint(input())",
        "open('notes', 'w').write(input())\nprint(open('notes').read())",
    ],
)
def test_contest_habits(grader, program):
    assert reward(grader, streams("é 1\n", "é 1\r\n"), program) == 1


@pytest.mark.parametrize("test", ["def test_f():\n    assert f(1) == 2", "import no_such_module\nassert f(1) == 2"])
def test_tests_that_cannot_judge_give_no_score(test, caplog):
    graded = group(asserts(test), RIGHT, DRAFT)
    with Grader(["code"]) as fresh:
        assert fresh.grade([graded]) == {"code_timeouts": 0, "missing/code": 2}
    assert "rows.jsonl, row 7" in caplog.text


def test_grading_starts_before_sampling_ends_on_any_thread(grader, monkeypatch):
    started = threading.Event()
    monkeypatch.setattr(code_reward, "find_program", lambda *a, **k: started.set() or find_program(*a, **k))
    graded = group(DOUBLE, RIGHT, DRAFT, "")

    def sampling():
        yield graded
        assert started.wait(30)

    thread = threading.Thread(target=grader.grade, args=[sampling()])
    thread.start()
    thread.join()
    assert [rollout.reward for rollout in graded.rollouts] == [1, 0, 0]


def test_mistakes_are_named(grader):
    with pytest.raises(UserError, match="row 3: the code reward needs tests"):
        grader.grade([Group(Problem("Q", "4", {}, "rows", 3), [], [Rollout([], [], "stop", "4")])])
    with pytest.raises(UserError, match="both math and code"):
        Grader(["math", "code"])


def test_each_data_set_is_judged_by_its_own_reward():
    def short(completions):
        return [0.5] * len(completions)

    def hints(completions, hint):
        return [len(text) for text in hint]

    def own(reward, answer, *texts, **columns):
        problem = Problem("Q", answer, columns, "rows", 1, reward=reward)
        return Group(problem, [], [Rollout([], [], "stop", text) for text in texts])

    program = group(DOUBLE, RIGHT, DRAFT)
    program.problem = replace(program.problem, reward="code")
    groups = [own("math", "4", "4", "4"), program, own("exact", "spam", "ham"), own(hints, None, "", hint="abc")]
    with make_grader(GradingSettings(reward=short, reward_weights=2), [g.problem for g in groups]) as mixed:
        metrics = mixed.grade(groups)
    assert [[rollout.reward for rollout in g.rollouts] for g in groups] == [[2, 2], [2, 1], [1], [4]]
    assert program.rollouts[0].scores == {"short": 0.5, "code": 1}
    means = {"short": 0.5, "math": 1, "code": 0.5, "exact": 0, "hints": 3}
    assert {name: (metrics[f"reward/{name}"], metrics[f"missing/{name}"]) for name in means} == {
        name: (mean, 0) for name, mean in means.items()
    }

    for rewards in ([], ["math"]):  # named twice, it counts once
        with make_grader(GradingSettings(reward=rewards), [groups[0].problem]) as alone:
            alone.grade(groups[:1])
        assert groups[0].rollouts[0].reward == 1
