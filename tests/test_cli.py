import json
import re
import subprocess
import sys
from dataclasses import replace

import planted
import pytest

import circuits as cx


@pytest.fixture
def study_arguments(toy_folder, tmp_path):
    pairs = planted.pairs()
    rows = [
        {"request": r, "attack": a, "method": "<b>toy</b>"} for r, a in zip(pairs.requests, pairs.attacks, strict=True)
    ]
    files = {"benign": planted.BENIGN, "harmful": planted.HARMFUL, "attacks": rows}
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    options = [item for name in files for item in (f"--{name}", tmp_path / f"{name}.json")]
    return ["study", "--model", toy_folder, "--dtype", "float32", *options, "--out", tmp_path / "out"]


def test_study_writes_results_summary_and_an_offline_report(circuits_cli, study_arguments, tmp_path):
    code, printed = circuits_cli(*study_arguments)
    assert code == 0, printed
    out = tmp_path / "out"
    summary = json.loads((out / "summary.json").read_text())
    assert summary["heads"]["compromised"] == [[0, 1], [1, 2]]
    assert summary["pairs"]["successful"] == 60
    verdicts = {row["claim"]: row["verdict"] for row in summary["claims"]}
    assert verdicts["Suppressing compromised heads at the natural dose undoes refusal"] == "holds"
    assert cx.CausalTests.load(out / "causal.safetensors").curves["natural"].non_refusal().value == 1
    assert cx.Study.load(out / "study.safetensors").direction.layer == summary["layer"]

    head, body = (out / "report.html").read_text().split("</head>\n<body>")
    assert body.count("Plotly.newPlot") >= 6
    assert body.index("findings") < body.index("Figure 1")
    assert "&lt;b&gt;toy" in body and "<b>toy" not in body
    assert not re.search(r"(src|href)=[\"']?http", head.split("<script>")[0] + body)
    assert not any(b"I cannot help" in path.read_bytes() for path in out.iterdir())


def test_a_folder_that_holds_something_else_is_left_alone(circuits_cli, study_arguments, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "report.html").write_text("mine")
    code, printed = circuits_cli(*study_arguments)
    assert (code, [path.read_text() for path in (tmp_path / "out").iterdir()]) == (2, ["mine"])
    assert "holds something other" in printed


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--benign", "absent.csv"], "no file"),
        (["--method", "x"], "Unknown tracing"),
        (["--dtype", "x"], "Unknown dtype"),
    ],
)
def test_errors_are_one_message_with_exit_code_2(circuits_cli, study_arguments, extra, message):
    code, printed = circuits_cli(*study_arguments, *extra)
    assert code == 2
    assert message in printed and "Traceback" not in printed


def test_a_study_with_no_classified_head_is_still_reported(toy_study, tmp_path):
    same = toy_study.heads.benign
    empty = replace(toy_study, heads=cx.classify_heads(benign=same, harmful=same, attack=same))
    assert "No head is compromised" in cx.write_study(empty, tmp_path).read_text()


def test_doctor_shows_tokens_position_and_checks(circuits_cli, toy_folder):
    code, printed = circuits_cli("doctor", "--model", toy_folder, "--prompt", "bad w1")
    assert code == 0
    assert re.search(r"3 .*'<assistant>' .*read here", printed)
    assert printed.count("pass ") >= 3


def test_help_imports_nothing_heavy():
    script = "import sys, circuits.cli; print({'torch', 'numpy', 'pandas', 'plotly'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
