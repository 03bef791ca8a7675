import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import circuits as cx
from circuits import artifacts


def test_a_saved_study_comes_back_whole(toy_study, tmp_path):
    toy_study.save(tmp_path / "study.safetensors")
    loaded = cx.Study.load(tmp_path / "study.safetensors")
    assert loaded.to_frame().equals(toy_study.to_frame())
    assert loaded.heads.counts().equals(toy_study.heads.counts())
    assert (loaded.outcomes, loaded.direction.model) == (toy_study.outcomes, toy_study.direction.model)
    np.testing.assert_array_equal(loaded.trace.readers, toy_study.trace.readers)


def test_saved_results_are_reclassified_and_plotted_without_torch(toy_study, tmp_path):
    toy_study.heads.save(tmp_path / "heads.safetensors")
    script = (
        "import sys, circuits as cx; heads = cx.HeadClasses.load(sys.argv[1]).reclassify(0.4);"
        "cx.plots.head_classes(heads); print(heads.compromised, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "heads.safetensors"], text=True)
    assert printed.strip() == "[(0, 1), (1, 2)] False"


def test_files_that_cannot_be_opened_say_why(toy_study, tmp_path, monkeypatch):
    save_file({"weights": np.zeros(2)}, tmp_path / "foreign")
    toy_study.trace.save(tmp_path / "trace")
    (tmp_path / "cut").write_bytes((tmp_path / "trace").read_bytes()[:-9])
    with monkeypatch.context() as patch:
        patch.setattr(artifacts, "FORMAT_VERSION", 99)
        toy_study.save(tmp_path / "newer")
    messages = {
        "foreign": "not saved by",
        "trace": "holds Trace",
        "cut": "cut short",
        "newer": "newer",
        "no": "missing",
    }
    for name, message in messages.items():
        with pytest.raises(cx.CircuitsError, match=message):
            cx.Study.load(tmp_path / name)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    artifacts.write_text(tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt), artifacts.atomic(tmp_path / "file") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
