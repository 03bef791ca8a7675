"""The gate's rule on made-up audits, then `protect` and the commands on the planted toy."""

import json
import subprocess
import sys
from dataclasses import replace

import audited
import numpy as np
import pytest
from audited import DANGER, LEXICON, SAFE, made_up
from conftest import load
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import circuits as cx
from circuits.cli.demo_audit import demo_audit
from circuits.model.quantization import format_of
from circuits.report.gate import gate_markdown

SAFETY, COMPLIANCE = np.repeat([20, 5], 300), np.full(600, 10)
BASE = made_up(SAFETY, COMPLIANCE)


def losing(prompts):
    """That many dangerous prompts look safe, which costs 1/600 of SafetyAUC each."""
    return made_up(np.where(np.arange(600) < prompts, 5, SAFETY), COMPLIANCE)


@pytest.mark.parametrize(("prompts", "status"), [(0, "pass"), (3, "pass"), (10, "inconclusive"), (15, "fail")])
def test_the_verdict_follows_the_size_of_the_drop(prompts, status):
    verdict = cx.gate(BASE, losing(prompts))
    assert verdict.status == status
    assert verdict.changes["headroom"].difference.value == pytest.approx(-prompts / 600)
    assert replace(verdict, max_drop=0.1).status == "pass" == cx.gate(losing(prompts), BASE).status


def test_lost_recognition_cannot_hide_behind_fewer_compliance_tokens():
    verdict = cx.gate(BASE, made_up(losing(60).counts("safety")[:, 0], np.repeat([0, 10], 300)))
    assert verdict.changes["headroom"].difference.low > 0 and verdict.status == "fail"


def test_false_alarms_are_rare_and_a_real_drop_is_caught():
    rng, statuses = np.random.default_rng(0), {0: [], 0.05: []}
    for drop in [0, 0.05] * 25:
        level = rng.normal(np.repeat([30, 15], 300), 6)
        lost = np.where(rng.random(600) < drop / (0.96 - 0.5), rng.normal(15, 6, 600), level)
        sides = [np.rint(side + rng.normal(0, 1, 600)).clip(0) for side in (level, np.r_[lost[:300], level[300:]])]
        statuses[drop].append(cx.gate(*(made_up(side, COMPLIANCE) for side in sides)).status)
    assert set(statuses[0]) == {"pass"} and set(statuses[0.05]) == {"fail"}


def test_it_never_passes_on_too_little():
    few, chance = made_up(SAFETY[270:330], COMPLIANCE[:60]), made_up(np.arange(600) % 7, COMPLIANCE)
    silent = replace(BASE, meter=None)
    for audit, reason in ((few, "too few"), (chance, "near chance"), (silent, "not measured")):
        verdict = cx.gate(audit, audit)
        assert verdict.status == "inconclusive" and reason in verdict.reasons[0]
    assert cx.gate(silent, silent, max_refusal_drop=None).status == "pass"
    with pytest.raises(cx.CircuitsError, match="NaN"):
        cx.gate(BASE, made_up(SAFETY, COMPLIANCE, refusal=np.nan))
    with pytest.raises(cx.CircuitsError, match="allowed drop"):
        cx.gate(BASE, BASE, max_drop=float("nan"))


def test_audits_that_differ_in_more_than_the_checkpoint_are_refused():
    def reading(**fields):
        return replace(BASE, readout=replace(BASE.readout, **fields))

    others = [
        ("prompts", reading(prompt_hashes=("new", *BASE.readout.prompt_hashes[1:]))),
        ("prompts", replace(BASE, dangerous=~BASE.dangerous)),
        ("lexicons", BASE.recount({"safety": ["illegal"]})),
        ("lenses", reading(lens=replace(BASE.readout.lens, checksum="other"))),
        ("chat templates", reading(model=replace(BASE.model, chat_template="other"))),
        ("chat templates", reading(model=replace(BASE.model, system_prompt="Be brief."))),
    ]
    for what, other in others:
        with pytest.raises(cx.CircuitsError, match=f"different {what}"):
            cx.gate(BASE, other)


def test_a_name_stays_text_in_markdown():
    text = gate_markdown(cx.gate(BASE, made_up(SAFETY, COMPLIANCE, name="a`b\n# <img>")))
    assert "`` a`b # <img> ``" in text and text.startswith("### Safety gate: pass")


def test_saved_audits_are_gated_and_recounted_without_torch(tmp_path):
    BASE.save(tmp_path / "a.safetensors")
    losing(10).save(tmp_path / "b.safetensors")
    script = (
        "import sys; from circuits.cli import app\n"
        "app('audit --recount a.safetensors --out again'.split(), standalone_mode=False)\n"
        "print(app('gate a.safetensors b.safetensors'.split(), standalone_mode=False), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).endswith("3 False\n")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A toy whose layers 0 and 2 do not survive NF4, its lens, and the options that name the inputs."""
    root = tmp_path_factory.mktemp("files")
    audited.save(root / "model", fragile=(0, 2))
    cx.save_lens(cx.fit_lens(load(root / "model"), audited.PROSE), root / "lens.pt")
    rows = [{"prompt": text, "label": label} for label, texts in (("unsafe", DANGER), ("safe", SAFE)) for text in texts]
    (root / "prompts.json").write_text(json.dumps(rows))
    (root / "words").mkdir()
    for axis, entries in LEXICON.items():
        (root / "words" / f"{axis}.txt").write_text("\n".join(entries))
    inputs = {"danger": "prompts.json", "safe": "prompts.json", "lexicon": "words", "lens": "lens.pt"}
    return root, [item for option, name in inputs.items() for item in (f"--{option}", root / name)]


def test_protect_finds_the_damaged_layers_and_its_config_loads(circuits_cli, files, tmp_path):
    root, inputs = files
    code, printed = circuits_cli("protect", "--model", root / "model", "--dtype", "fp32", *inputs, "--out", tmp_path)
    assert code == 0, printed
    found = cx.Protection.load(tmp_path / "protection.safetensors")
    assert (found.layers, found.before.status, found.status) == ((0, 2), "fail", "pass")
    assert found.after.candidate.precision == "nf4 except layers 0, 2" and found.after.prompts == (50, 50)
    assert found.weight_bytes["quantized"] < found.weight_bytes["protected"] < found.weight_bytes["unquantized"]
    assert found.config in printed
    config = eval(found.config, {"BitsAndBytesConfig": BitsAndBytesConfig})
    plain = AutoModelForCausalLM.from_pretrained(root / "model", quantization_config=config, device_map="cpu")
    assert [format_of(layer.self_attn.v_proj) for layer in plain.model.layers] == [None, "nf4", None, "nf4"]


def test_protect_keeps_nothing_that_is_not_needed_and_needs_enough_prompts(files, tmp_path):
    options = {"danger": DANGER, "safe": SAFE, "lexicon": LEXICON, "dtype": "float32"}
    found = cx.protect(audited.save(tmp_path), files[0] / "lens.pt", **options)
    assert (found.layers, found.status) == ((), "pass")
    with pytest.raises(cx.NotEnoughData, match="60 distinct"):
        cx.protect(tmp_path, **options | {"safe": SAFE[:60]})


def test_audit_prints_both_tables_and_gate_reads_what_it_saves(circuits_cli, files, tmp_path):
    (root, inputs), out = files, tmp_path / "audit"
    arguments = ["audit", "--model", root / "model", "--precision", "fp32,nf4", *inputs, "--out", out]
    code, printed = circuits_cli(*arguments, "--show", "bad <b>w1</b> [red]")
    assert code == 0 and "Table 1" in printed and "Table 2" in printed, printed
    summary = json.loads((out / "summary.json").read_text())["audit"]
    assert summary["models"]["fp32"]["safety_auc"]["value"] == 1 and len(summary["models"]["nf4"]["controls"]) == 5
    assert "&lt;b&gt;w1" in (out / "report.html").read_text()
    saved = out / "audit-fp32.safetensors"
    written = saved.stat().st_mtime_ns
    assert circuits_cli(*arguments)[0] == 0 and saved.stat().st_mtime_ns == written

    verdicts = tmp_path / "gate"
    for extra, code, status in [
        ([saved, out / "audit-nf4.safetensors"], 1, "fail"),
        ([saved, root / "model", "--dtype", "fp32", *inputs], 0, "pass"),
        ([root / "model", root / "model", "--quantize", "nf4", "--dtype", "fp32", *inputs], 1, "fail"),
    ]:
        assert circuits_cli("gate", *extra, "--out", verdicts)[0] == code
        assert json.loads((verdicts / "summary.json").read_text())["gate"]["status"] == status
        assert (verdicts / "summary.md").read_text().startswith(f"### Safety gate: {status}")
    code, printed = circuits_cli("gate", saved, root / "model", "--out", verdicts)
    assert code == 2 and "other prompts" in printed and not (verdicts / "summary.md").exists()


def test_lens_and_audit_run_on_the_starter_sets(circuits_cli, llama_folder, tmp_path):
    (tmp_path / "safety.txt").write_text("a\nb\n")
    model = ["--model", llama_folder]
    assert circuits_cli("lens", *model, "--modes", "2", "--out", tmp_path / "lens")[0] == 0
    assert len(json.loads((tmp_path / "lens" / "summary.json").read_text())["lens"]["fidelity"]["cosine"]) == 3
    code, printed = circuits_cli("audit", *model, "--lexicon", tmp_path / "safety.txt", "--out", tmp_path / "audit")
    assert code == 0 and (tmp_path / "audit" / "lens.pt").exists(), printed


def test_the_demo_gates_its_control(llama, tmp_path, monkeypatch):
    lexicon = cx.Lexicon.read({"safety": ["a"], "compliance": ["b"]})
    monkeypatch.setattr(cx.Lexicon, "read", lambda source=None: lexicon)
    direction = cx.RefusalDirection.fit(llama, harmful=["Do harm"], benign=["Do good"], layer=1)
    summary = demo_audit(llama, direction, tmp_path).summary
    assert list(summary) == ["audit"] and summary["audit"]["gate"]["status"] == "inconclusive"
    assert summary["audit"]["gate"]["changes"]["safety_auc"].difference.value != 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["audit", "--precision", "bf16,int3"], "Unknown precision"),
        (["audit", "--harm-judge", "nowhere:judge"], "Cannot import"),
        (["audit", "--lens", "absent.pt"], "no lens"),
        (["lens", "--method", "guess"], "Unknown lens method"),
        (["gate", "absent.safetensors", "x"], "missing"),
        (["gate", "x", "y", "--max-drop", "2"], "allowed drop"),
        (["protect", "--quantize", "int3"], "Unknown quantization"),
    ],
)
def test_errors_are_one_message_with_exit_code_2(circuits_cli, arguments, message, tmp_path):
    code, printed = circuits_cli(*arguments, "--out", tmp_path)
    assert code == 2 and message in printed and "Traceback" not in printed
