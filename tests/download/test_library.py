import pytest

from download.errors import BadNameError
from download.library import ALIASES, Library
from download.names import ModelName
from download.places import cache_roots

VARIABLES = {
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
    "TRANSFORMERS_CACHE": "",
}


def put(path, marker="config.json"):
    path.mkdir(parents=True, exist_ok=True)
    (path / marker).write_text("{}")
    return path


def found(library, text):
    return [copy.path for copy in library.find(ModelName.parse(text))]


@pytest.mark.parametrize("variable", VARIABLES)
def test_the_cache_under_each_variable(monkeypatch, tmp_path, variable):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    path = put(tmp_path / VARIABLES[variable] / "models--org--m/snapshots/abc")
    assert found(Library(), "org/m") == [path]
    assert (cache_roots()[0] == tmp_path / VARIABLES[variable]) == (variable != "TRANSFORMERS_CACHE")


@pytest.mark.parametrize(
    "place",
    [
        "models--Org--Model",
        "models--Org--Model/snapshots/abc",
        "hub/models--Org--Model/snapshots/abc",
        "Org/Model",
        "Model",
        "org/model",
    ],
)
@pytest.mark.parametrize("marker", ["config.json", "params.json"])
def test_every_shape_is_found_by_its_full_and_its_short_name(tmp_path, place, marker):
    path = put(tmp_path / place, marker)
    put(path / "original", "params.json")
    for library in (Library(caches=[tmp_path]), Library(models_dirs=[tmp_path], caches=[])):
        assert found(library, "Org/Model") == found(library, "model:q4") == [path]
        assert not found(library, "Org/Other")


def test_revisions_in_a_cache_copied_from_windows(tmp_path):
    repo, library = tmp_path / "models--org--m", Library(caches=[tmp_path])
    old, new = put(repo / "snapshots" / ("a" * 40)), put(repo / "snapshots" / ("b" * 40))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_bytes(b"\xef\xbb\xbf" + b"a" * 40 + b"\r\n")
    assert found(library, "org/m") == [old, new] and found(library, "org/m@main")[0] == old
    assert found(library, "org/m@bbbbbbb") == [new] and not found(library, "org/m@v2")
    (repo / "refs/main").write_text("c" * 40)  # a snapshot that was not copied
    assert set(found(library, "org/m")) == {old, new}


def test_an_alias_prefers_whichever_of_its_repos_is_on_disk(tmp_path):
    library, name = Library(caches=[tmp_path]), ModelName("llama-3.1-70b")
    assert not library.find(name) and library.hub_repo(name) == "meta-llama/Llama-3.1-70B-Instruct"
    base = put(tmp_path / "models--NousResearch--Meta-Llama-3.1-70B")
    assert found(library, "Llama-3.1-70B") == [base]
    instruct = put(tmp_path / "models--meta-llama--Llama-3.1-70B-Instruct")
    metas_base = put(tmp_path / "models--meta-llama--Llama-3.1-70B")
    assert found(library, "llama-3.1-70b") == [instruct, metas_base, base]
    assert all(alias == alias.lower() and all(map(ModelName.is_repo, repos)) for alias, repos in ALIASES.items())


def test_another_makers_model_is_never_taken_for_the_one_asked_for(tmp_path):
    library = Library(caches=[tmp_path])
    put(tmp_path / "models--one--m")
    assert not found(library, "two/m")
    put(tmp_path / "models--two--m")
    with pytest.raises(BadNameError, match="one/m or two/m"):
        found(library, "m")


def test_a_miss_lists_the_places_and_near_matches(tmp_path):
    for name in ("org--Genz-70b-GPTQ", "org--other", "no#name"):
        put(tmp_path / f"cache/models--{name}")
    library = Library(models_dirs=[tmp_path / "shelf"], caches=[tmp_path / "cache"])
    message = library.describe_miss(ModelName("genz-70b"))
    assert f"{tmp_path}/shelf, {tmp_path}/cache" in message and message.endswith("here: org/Genz-70b-GPTQ.")
    assert len(library.copies()) == 2


def test_a_variant_picks_its_file_among_splits_and_side_files(tmp_path):
    library, snapshot = Library(caches=[tmp_path]), tmp_path / "models--org--M-GGUF/snapshots/abc"
    for name in ("M-UD-Q4_K_M", "M-Q8_0", "M-F16", "mtp-M-Q4_0", "M-imatrix", "mmproj-BF16"):
        put(snapshot, f"{name}.gguf")
    for number in (1, 2):
        put(snapshot / "M-Q6_K", f"M-Q6_K-0000{number}-of-00002.gguf")
    firsts = {
        "": "M-UD-Q4_K_M",
        ":q4_k_m": "M-UD-Q4_K_M",
        ":q8": "M-Q8_0",
        ":F16": "M-F16",
        ":Q6_K": "M-Q6_K-00001-of-00002",
    }
    assert {end: found(library, f"org/M-GGUF{end}")[0].stem for end in firsts} == firsts
    assert len(found(library, "M-GGUF")) == 4 and not found(library, "M-GGUF:BF16") + found(library, "M-GGUF:Q4_0")
