"""Lenses, against `JacobianLens.fit` and plain autograd."""

from contextlib import ExitStack

import numpy as np
import pytest
import tiny
import torch
from conftest import load
from reference import Plain
from safetensors.torch import load_file, save_file
from transformer_lens.tools.analysis import JacobianLens

import circuits as cx
from circuits.jspace import chain
from circuits.jspace import lens as lenses
from circuits.jspace.fidelity import JacobianSample
from circuits.model.passages import Passages

PROSE = [text[: 70 + 3 * index] for index, text in enumerate(cx.starter("prose"))]
FIT, HELD = PROSE[:4], PROSE[4:8]


def theirs(model, texts=FIT):
    return JacobianLens.fit(model.bridge, texts, corpus="test", dim_batch=64, show_progress=False)


def ours(model, texts=FIT, **options):
    return cx.fit_lens(model, texts, held_out=HELD, **options)


def error(found, expected):
    return float((found - expected).norm() / (expected - torch.eye(len(expected))).norm())


@pytest.fixture(scope="module")
def lens(llama):
    return ours(llama)


def test_sampled_rows_are_those_of_the_exact_fit(model):
    rows = Passages.encode(model.runner, FIT).jacobian_rows(np.eye(model.anatomy.d_model)[:3]).mean(axis=0)
    expected = torch.stack(list(theirs(model).jacobians.values()), dim=1)[:3]
    np.testing.assert_allclose(rows, expected, atol=1e-3)


@pytest.mark.parametrize("silent", ["attention", "mlp"])
def test_one_sub_block_equals_autograd_with_its_norms_held_still(model, folder, silent, monkeypatch):
    """Rotary queries and keys, shared heads, windows, soft caps, biases and every gain are in this."""
    plain, last, width = Plain(folder), model.n_layers - 1, model.anatomy.d_model

    def still(norm, inputs, output):
        scale = (inputs[0].pow(2).mean(-1, keepdim=True) + plain.config.rms_norm_eps).sqrt()
        return output * scale / scale.detach()

    def jacobian(text):
        seen, nudge = [], torch.zeros(width, requires_grad=True)
        ids = model.bridge.to_tokens(text)
        counted = ((torch.arange(ids.shape[1]) >= 16) & (torch.arange(ids.shape[1]) < ids.shape[1] - 1))[:, None]
        with ExitStack() as stack:
            hooks = [(norm, still) for name, norm in plain.layers[last].named_modules() if "norm" in name]
            hooks += [(getattr(plain, f"{silent}_output")(last), lambda m, i, out: out.detach())]
            hooks += [(plain.layers[last - 1], lambda m, i, out: out + counted * nudge)]
            hooks += [(plain.layers[last], lambda m, i, out: seen.append(out[0]))]
            for module, hook in hooks:
                stack.enter_context(module.register_forward_hook(hook))
            plain.model(ids, use_cache=False)
        total = (seen[0] * counted).sum(0) / counted.sum()
        return torch.autograd.grad(total, nudge, torch.eye(width), is_grads_batched=True)[0]

    monkeypatch.setattr(chain, "_without_radial", lambda g, *_: g)
    monkeypatch.setattr(chain._Block, f"_{silent}", lambda self, g: 0 * g)
    found = chain.chain(Passages.encode(model.runner, FIT), modes=1)[last - 1]
    assert error(found, torch.stack([jacobian(text) for text in FIT]).mean(0)) < 1e-4


def test_more_modes_come_closer_to_the_exact_lens(model):
    exact, passages = theirs(model, PROSE[:8]).jacobians[0], Passages.encode(model.runner, PROSE[:8])
    plain, better = (error(chain.chain(passages, modes)[0], exact) for modes in (1, 16))
    assert better < 0.95 * plain < 0.9


def test_tokens_that_receive_much_attention_get_a_mode_of_their_own(llama, llama_folder, monkeypatch):
    monkeypatch.setattr(chain, "_SINK", 0.8)
    passages = Passages.encode(llama.runner, [text[:200] for text in cx.starter("prose")[:1]])
    weights, counted = passages.weights, passages.weights[0] > 0
    patterns = Plain(llama_folder).model(passages.tokens, output_attentions=True).attentions[:3]
    sinks = torch.cat(patterns).mean((0, 1))[counted].sum(0)[counted] > 0.8
    phi = chain._token_modes(passages, weights, 4)
    assert sinks.any() and torch.equal(phi[0, counted, 1] > 0, sinks)
    np.testing.assert_allclose(torch.einsum("tp,tpj,tpk->jk", weights, phi, phi), np.eye(4), atol=1e-4)


def test_fidelity_is_unbiased_by_the_noise_between_texts_and_its_interval_covers():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(200, 200))
    lens = truth + 0.5 * rng.normal(size=truth.shape)
    cosine = (truth * lens).sum() / np.linalg.norm(truth) / np.linalg.norm(lens)
    found, by_four = [], []
    for _ in range(200):
        directions = rng.choice([-1.0, 1.0], (4, 200))
        rows = directions @ truth + 2 * 200**0.5 * rng.normal(size=(8, 4, 200))
        sample = JacobianSample(rows[:, :, None], directions, (), None)
        found += sample.fidelity(JacobianLens({0: torch.tensor(lens)}, n_prompts=1, d_model=200)).estimates
        by_four.append(sample.exact_fit(4))
    assert np.mean([each.value for each in found]) == pytest.approx(cosine, abs=0.005)
    assert np.mean([each.low < cosine < each.high for each in found]) > 0.9
    assert np.mean(by_four) == pytest.approx(0.5**0.5, abs=0.01)  # the noise has four times the signal's energy


def test_a_lens_is_transformer_lens_own_and_records_its_fidelity(llama, lens, tmp_path):
    assert type(lens) is JacobianLens and lens.validate_model(llama.bridge).source_layers == [0, 1, 2]
    cx.save_lens(lens, tmp_path / "lens.pt")
    record = cx.lens_record(cx.load_lens(tmp_path, llama))
    assert record == cx.lens_record(lens) and (record.method, record.fidelity.texts) == ("chain", 4)
    assert np.mean(record.fidelity.cosine) > np.mean(record.fidelity.logit_lens)
    assert lens.metadata["circuits"]["model"]["precision"] == "float32"
    with pytest.raises(cx.CircuitsError, match="fitted on some"):
        cx.sample_jacobian(llama, PROSE[:6]).fidelity(lens)


def test_the_same_texts_give_the_same_lens_in_any_order_and_under_inference_mode(llama, lens):
    with torch.inference_mode():
        assert cx.lens_record(ours(llama, FIT[::-1])).checksum == cx.lens_record(lens).checksum
        assert ours(llama, FIT[:1], method="exact").n_prompts == 1


def test_the_exact_fit_resumes_and_notices_other_texts(llama, tmp_path, monkeypatch):
    expected, fit, calls = theirs(llama), JacobianLens.fit, []

    def interrupted(bridge, texts, **options):
        calls.append(texts)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return fit(bridge, texts, dim_batch=32, **options)

    monkeypatch.setattr(JacobianLens, "fit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ours(llama, method="exact", folder=tmp_path)
    resumed = ours(llama, method="exact", folder=tmp_path)
    assert len(calls) == 5 and error(resumed.jacobians[0], expected.jacobians[0]) < 1e-5
    assert ours(llama, PROSE[8:10], method="exact", folder=tmp_path).n_prompts == 2 and len(calls) == 7


def test_nf4_gives_its_jacobian_and_not_the_identity(tmp_path):
    folder = tiny.save("llama", tmp_path, hidden_size=64, intermediate_size=64, head_dim=16, num_hidden_layers=2)
    expected = theirs(load(folder)).jacobians[0]
    for method in ("exact", "chain"):
        assert error(ours(load(folder, quantize="nf4"), method=method).jacobians[0], expected) < 0.8


def test_a_lens_serves_a_fine_tune_under_any_name_and_no_other_model(llama, lens, tmp_path):
    file = tiny.save("llama", tmp_path / "tuned") / "model.safetensors"
    save_file({name: weight + 0.01 * torch.randn_like(weight) for name, weight in load_file(file).items()}, file)
    assert cx.load_lens(lens, load(file.parent)) is lens
    other = load(tiny.save("llama", tmp_path / "other", seed=1))
    with pytest.raises(cx.CircuitsError, match="not that model"):
        cx.load_lens(lens, other)
    bare = JacobianLens(lens.jacobians, n_prompts=4, d_model=32)
    assert cx.lens_record(cx.load_lens(bare, llama)).method == "external"
    with pytest.raises(cx.CircuitsError, match="does not belong"):
        cx.load_lens(bare, other)
    with pytest.raises(cx.CircuitsError, match="width or the layers"):
        cx.load_lens(JacobianLens({0: torch.eye(8)}, n_prompts=1, d_model=8), llama)


def test_a_published_lens_is_the_default_where_there_is_one(llama, lens, monkeypatch):
    with pytest.raises(cx.CircuitsError, match="no published lens"):
        cx.fit_lens(llama, method="published")
    registry = {"tiny": {"aliases": [llama.identity.name], "repo_id": "", "filename": ""}}
    monkeypatch.setattr(lenses.jacobian_lens, "_REGISTRY_CACHE", registry)
    monkeypatch.setattr(
        JacobianLens, "from_pretrained", lambda _: JacobianLens(lens.jacobians, n_prompts=9, d_model=32)
    )
    record = cx.lens_record(cx.fit_lens(llama))
    assert (record.method, record.texts, record.checksum) == ("published", 9, cx.lens_record(lens).checksum)
    assert cx.lens_record(ours(llama)).method == "chain"


def test_float16_overflow_and_damaged_files_are_refused(llama, lens, tmp_path):
    large = JacobianLens({0: 1e6 * lens.jacobians[0]}, n_prompts=1, d_model=32, metadata=lens.metadata)
    cx.save_lens(large, tmp_path / "ours.pt")
    assert torch.equal(cx.load_lens(tmp_path / "ours.pt", llama).jacobians[0], large.jacobians[0])
    large.save(str(tmp_path / "theirs.pt"))
    (tmp_path / "cut.pt").write_bytes((tmp_path / "ours.pt").read_bytes()[:500])
    (tmp_path / "text.pt").write_text("hello")
    for name, message in {
        "theirs": "infinity at layer 0",
        "cut": "not a lens",
        "text": "not a lens",
        "no": "missing",
    }.items():
        with pytest.raises(cx.CircuitsError, match=message):
            cx.load_lens(tmp_path / f"{name}.pt", llama)


@pytest.mark.parametrize("method", ["chain", "exact"])
def test_a_short_text_is_refused_not_skipped(llama, method):
    with pytest.raises(cx.CircuitsError, match="'Too short' has"):
        ours(llama, [*FIT, "Too short"], method=method)
