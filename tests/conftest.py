import planted
import pytest
import tiny
import torch
from reference import Plain

import circuits as cx

torch.set_num_threads(1)  # the models are too small to share out


def load(folder, **options):
    return cx.load(folder, dtype="float32", device="cpu", **options)


@pytest.fixture(scope="session", params=tiny.FAMILIES)
def folder(request, tmp_path_factory):
    return tiny.save(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="session")
def model(folder):
    """A tiny random model of each family in turn."""
    return load(folder)


@pytest.fixture(scope="session")
def plain(folder):
    return Plain(folder)


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("one"))


@pytest.fixture(scope="session")
def llama(llama_folder):
    return load(llama_folder)


@pytest.fixture(scope="session")
def toy_folder(tmp_path_factory):
    return planted.save(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def toy(toy_folder):
    return load(toy_folder)


@pytest.fixture(scope="session")
def toy_data():
    return cx.StudyData.read(planted.BENIGN, planted.HARMFUL, planted.pairs())


@pytest.fixture(scope="session")
def toy_study(toy, toy_data):
    return cx.Study.run(toy, toy_data, layer=3)


@pytest.fixture
def circuits_cli(monkeypatch, capsys):
    """Run the command line in this process; returns the exit code and all that it printed."""
    from circuits.cli import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["circuits", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run
