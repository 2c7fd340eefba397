import pytest

from download.errors import BadNameError, DamagedFileError
from download.folder import Folder
from download.library import Library, cache_root
from download.names import ModelName


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("org/Model-1.7B", ("org/Model-1.7B", None, None)),
        (" org/m:q4\n", ("org/m", None, "q4")),
        ("org/m@refs/pr/3:f32", ("org/m", "refs/pr/3", "f32")),
        ("my modèle (1)", ("my modèle (1)", None, None)),
    ],
)
def test_names(text, parts):
    assert ModelName.parse(text) == ModelName(*parts) and str(ModelName(*parts)) == text.strip()


@pytest.mark.parametrize(
    "text", ["", "..", "%2e%2e", "a/../..", "a/..", "/etc", "a\\b", "a/b/c", "m@../x", "~/m", "a\0", "模" * 100]
)
def test_a_name_is_never_a_path(text):
    with pytest.raises(BadNameError):
        ModelName.parse(text)


@pytest.mark.parametrize(
    ("variable", "below"),
    [("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_the_cache_follows_each_variable(monkeypatch, tmp_path, variable, below):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    assert cache_root() == tmp_path / below


def test_revisions_in_the_cache(tmp_path):
    repo, library = tmp_path / "models--org--m", Library(tmp_path, {})
    (repo / "snapshots/aaa").mkdir(parents=True)
    assert library.commit(library.find(ModelName("org/m"))) == "aaa"
    (repo / "snapshots/bbb").mkdir()
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("aaa\n")
    assert library.commit(library.find(ModelName("org/m"))) == "aaa"
    assert library.commit(library.find(ModelName("org/m", "bbb"))) == "bbb"
    assert library.find(ModelName("org/m", "ccc")) is None
    (tmp_path / "models--no#name").mkdir()
    assert library.names() == [ModelName("org/m")]


def test_a_folder_reads_nothing_outside_itself(tmp_path):
    (tmp_path / "marker").write_text("secret")
    (tmp_path / "model").mkdir()
    for name in ("../marker", str(tmp_path / "marker")):
        with pytest.raises(DamagedFileError):
            Folder(tmp_path / "model").read_text(name)


def test_json_as_windows_saves_it(tmp_path):
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"a": 1\r\n}')
    assert Folder(tmp_path).read_json("config.json") == {"a": 1}
