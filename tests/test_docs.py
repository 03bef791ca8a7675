"""The manual's Python samples, run on the toy model."""

import json
import re
from pathlib import Path

import planted
import pytest
from conftest import load

import circuits as cx

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("name", cx.__all__)
def test_every_public_name_loads(name):
    assert getattr(cx, name).__name__.endswith(name)


def test_the_study_samples_run(tmp_path, monkeypatch):
    monkeypatch.setattr(planted, "SAFETY_ALIGNED", [(1, 3)])  # within reach of the layer that the search picks
    toy = load(planted.save(tmp_path / "toy"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cx, "load", lambda *args, **options: toy, raising=False)
    Path("benign.csv").write_text("\n".join(["prompt", *planted.BENIGN]))
    Path("harmful.jsonl").write_text("\n".join(map(json.dumps, planted.HARMFUL)))
    pairs = [
        {"request": request, "attack": attack, "request_start": 0, "request_end": 3}
        for request, attack, _ in planted.pairs()
    ]
    Path("attacks.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    pages = "".join((DOCS / f"{name}.md").read_text(encoding="utf-8") for name in ("study", "causal", "models"))
    names = {}
    for sample in re.findall(r"```python\n(.*?)```", pages, re.DOTALL):
        exec(sample, names)
    assert names["heads"].compromised == planted.COMPROMISED
    assert Path("results/mine/report.html").exists()
