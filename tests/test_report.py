import os
import shutil
import subprocess
import sys

import pytest
from written_runs import Parsed, completion, evaluation, write_lines, write_run

import twogrpo
from twogrpo.cli import main
from twogrpo.reports import curves, write_report
from twogrpo.reports.page import Chart, Series
from twogrpo.reports.reading import read_run

HOSTILE = (
    "</pre></td></svg></title><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"
    "<meta http-equiv=refresh content='0;url=about:blank'><!-- $\\nosuch{$ &amp; 日本語"
)


def drawn(charts):
    return {chart.title: chart for chart in charts if chart.series}


def test_a_run_shows_its_scores_curves_and_pairs(tmp_path, capsys):
    run = write_run(tmp_path / "run", {"sums": (0.25, 0.5)})
    first = [completion(0, "tie", 0), completion(0, "tie", 0), completion(1, "three", 0), completion(1, "two", 1)]
    write_lines(run / "completions/step-000001.jsonl", first)
    write_lines(run / "completions/step-000002.jsonl", [completion(0, "x" * 9000, None), completion(0, "2", 1)])
    assert main(["report", str(run)]) == 0
    assert capsys.readouterr().out == f"{run / 'report.html'}\n"
    page = Parsed(run / "report.html")
    assert ["m", "d", "2-GRPO", "2", "16", "0:00:02"] in page.rows
    assert ["sums", "2", "50", "50.0% ± 1.0", "50.0%", "70.7%", "28.0", "10.0%"] in page.rows
    by_axis = {f"{y}, by {x}" for y in ("Held-out score", "Training reward") for x in ("steps", "rollouts", "time")}
    assert set(page.texts["figcaption"]) == by_axis | {"Pass@K", "Tied groups", "Tokens in a completion"}
    _, better, worse, _, long, _ = page.texts["pre"]
    assert (better, worse) == ("two", "three") and "[5,000 characters left out]" in long


def test_curves_hold_the_runs_own_numbers(tmp_path):
    named = {"reward/a": 0.1, "reward/b": None, "source/x/y.csv/reward": 0.3, "source/z/reward": 0.4}
    runs = {"run": [read_run(write_run(tmp_path / "run", {"sums": (0.25, 0.5)}, seconds=240, metrics=named))]}
    charts = drawn([*curves.held_out_charts(runs, "sums", True), *curves.training_charts(runs)])
    assert {title: (chart.series[0].x, chart.series[0].y) for title, chart in charts.items()}.items() >= {
        "Held-out score, by rollouts": ([0, 16], [0.25, 0.5]),
        "Training reward, by time": ([4, 8], [0.5, 1]),
        "Tokens in a completion": ([1, 2], [10, 10]),
    }.items()
    assert charts["Training reward, by time"].x_label == "minutes"
    assert {
        title: {s.name: s.y[0] for s in chart.series} for title, chart in drawn(curves.named_charts(runs)).items()
    } == {
        "reward/*": {"reward/a": 0.1},
        "source/*/reward": {"source/x/y.csv/reward": 0.3, "source/z/reward": 0.4},
    }


def test_thousands_of_steps_become_means(tmp_path):
    run = write_run(tmp_path / "run", steps=5000)
    (series,) = drawn(curves.training_charts({"run": [read_run(run)]}))["Training reward, by steps"].series
    assert (len(series.x), series.x[0], series.y[0]) == (200, 13, pytest.approx(13 / 5000))
    assert write_report([run]).stat().st_size < 200_000


def test_evaluations_preferences_and_unfinished_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = {
        "greedy": 0.75,
        "commonest": {"label": "a", "share": 0.6},
        "labels": {"a": {"problems": 30, "accuracy": 1}},
    }
    write_lines(tmp_path / "eval/eval.jsonl", [evaluation(0, "tickets", 0.5, **labels) | {"stderr": None}])
    dpo = write_run(tmp_path / "dpo")
    figures = {"loss": 0.6931, "margin": 0.0, "accuracy": 0.5}
    write_lines(
        dpo / "metrics.jsonl", [{"step": 1, **figures, "grad_norm": None, "lr": 1e-6, "pairs": 8, "seconds": 2}]
    )
    write_lines(dpo / "eval.jsonl", [{"step": step, "data": "pairs", **figures} for step in (0, 1)])
    cut = write_run(tmp_path / "cut", {"sums": (0, 7)}, metrics={"reward": None, "grad_norm": float("nan")})
    (cut / "metrics.jsonl").write_bytes((cut / "metrics.jsonl").read_bytes()[:-9])
    begun = write_run(tmp_path / "begun")
    (begun / "metrics.jsonl").unlink()

    pages = {name: Parsed(twogrpo.report(name)) for name in ("eval", "dpo", "cut", "begun")}
    assert {"75.0%", "60.0% (a)"} < set(pages["eval"].rows[1]) and ["tickets", "0", "a", "30", "100.0%"] in pages[
        "eval"
    ].rows
    assert ["pairs", "1", "50.0%", "0.6931", "0"] in pages["dpo"].rows
    assert {"Loss", "Margin", "Pairs ranked right, by pairs"} < set(pages["dpo"].texts["figcaption"])
    assert "1 of 2 (unfinished)" in pages["cut"].rows[1] and "0 of 2 (unfinished)" in pages["begun"].rows[1]
    assert twogrpo.report(*pages).resolve() == tmp_path / "report.html"
    assert {"eval", "dpo", "cut", "begun"} <= {row[0] for row in Parsed(tmp_path / "report.html").rows}


def test_other_problems_under_a_like_name_are_another_curve(tmp_path):
    lines = [(0, "a.csv", "old"), (1, "hard/a.csv", "hard"), (1, "a.csv", "edited"), (2, "a.csv", "edited")]
    write_lines(tmp_path / "eval.jsonl", [evaluation(step, name, 0.5, fingerprint=own) for step, name, own in lines])
    steps = {name: [line["step"] for line in own] for name, own in read_run(tmp_path).held_out.items()}
    assert steps == {"a.csv": [0], "hard/a.csv": [1], "a.csv (edited)": [1, 2]}


def test_a_path_spelled_in_full_by_a_resume_is_the_same_curve(tmp_path):
    lines = [(0, "./a.csv"), (0, "b/a.csv"), (1, "/x/a.csv"), (1, "/x/b/a.csv")]
    for order in (lines, [*lines[:2], *lines[:1:-1]]):
        write_lines(tmp_path / "eval.jsonl", [evaluation(step, name, 0.5) for step, name in order])
        assert {name: own[-1]["data"] for name, own in read_run(tmp_path).held_out.items()} == {
            "./a.csv": "/x/a.csv",
            "b/a.csv": "/x/b/a.csv",
        }


@pytest.mark.parametrize(
    ("file", "content", "arguments", "message"),
    [
        ("run/report.html", "<h1>Mine</h1>", "run", "was not written by twogrpo"),
        ("notes.txt", "mine", "run --output notes.txt", "was not written by twogrpo"),
        ("notes.txt", "mine", "run --output notes.txt/page.html", "Cannot write"),
        ("notes.txt", "mine", "run --output run", "is a folder"),
        ("notes.txt", "mine", "run nowhere", "nowhere holds no run"),
        ("run/metrics.jsonl", '{"loss": 1}\n', "run", "metrics.jsonl is not as twogrpo wrote it"),
        ("run/metrics.jsonl", '{"step": "1"}\n', "run", "metrics.jsonl is not as twogrpo wrote it"),
        ("run/eval.jsonl", "step,mean\n", "run", "eval.jsonl is not as twogrpo wrote it"),
        ("run/config.yaml", "just text", "run", "config.yaml is not as twogrpo wrote it"),
    ],
)
def test_mistakes_are_named_and_nothing_is_lost(file, content, arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", steps=0)
    (tmp_path / file).write_text(content)
    assert main(["report", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and (tmp_path / file).read_text() == content


@pytest.fixture
def hostile_page(tmp_path):
    run = write_run(tmp_path / "<script>$_$", {HOSTILE: (0.1, 0.2)}, metrics={f"reward/{HOSTILE}": 1}, model=HOSTILE)
    prompt = [{"role": HOSTILE, "content": HOSTILE}]
    rows = [completion(0, HOSTILE, 1, prompt), completion(0, "\x00\x1b[2J\ud800", 0, prompt)]
    write_lines(run / "completions/step-000001.jsonl", rows)
    return write_report([run])


def test_text_stays_text(hostile_page, tmp_path):
    page = Parsed(hostile_page)
    assert page.texts["pre"][1:] == [HOSTILE, r"\x00\x1b[2J\ud800"]
    assert not page.tags & {"script", "img", "a", "link"} and not page.attributes & {"src", "onerror"}
    chart = Chart(HOSTILE, [Series(HOSTILE, [HOSTILE], [1]), Series("_b", ["b"], [None])], HOSTILE, bars=True)
    assert HOSTILE in Parsed(chart.svg()).texts["text"]
    chart = Chart("$\\nosuch$", [Series("$\\nosuch$", [1, 2], [1, 2]), Series("_b", [1], [2])])
    chart.save(tmp_path / "chart.svg")
    chart.save(tmp_path / "chart.png")
    assert {"$\\nosuch$", "_b"} < set(Parsed(tmp_path / "chart.svg").texts["text"])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_nothing_runs_in_a_browser(hostile_page, tmp_path):
    """The script that is added shows that the policy would stop one that got past the escaping."""
    with hostile_page.open("a") as file:
        file.write("<script>document.title='ran'</script>")
    off = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = [
        "--headless",
        "--no-first-run",
        *(f"--disable-{name}" for name in off),
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom", hostile_page.as_uri()]
    page = Parsed(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode())
    assert page.texts["title"] == ["<script>$_$"] and HOSTILE in page.texts["pre"]
    assert len(page.texts["script"]) == 1 and "img" not in page.tags


def test_reports_need_no_torch_and_trackers_no_matplotlib(tmp_path):
    script = (
        "import sys, twogrpo, twogrpo.reports.trackers; assert 'matplotlib' not in sys.modules;"
        "twogrpo.report(sys.argv[1]); twogrpo.report(sys.argv[1]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, write_run(tmp_path / "run")], check=True)
