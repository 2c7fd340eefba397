"""A GGUF file with nothing beside it, wherever people keep one."""

import json

import openai
import pytest

from tests.cluster.test_faults import stages
from tests.support import llama_cpp
from tests.support.hub import using
from tests.support.models import reference_chat
from tests.support.nodes import hearth, wait_for

pytestmark = llama_cpp.needs_source
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def file(tmp_path_factory, smol):
    return llama_cpp.convert(smol, tmp_path_factory.mktemp("gguf") / "Smol-BF16.gguf")


@pytest.fixture(scope="module")
def expected(smol):
    return reference_chat(smol, [{"role": "user", "content": QUESTION}], 12)[0]


def put(path, file):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(file)


def test_ollamas_and_lm_studios_models_are_listed_and_used_in_place(lab, file, expected, tmp_path):
    ollama, home = tmp_path / "ollama", tmp_path / "home"
    put(ollama / "blobs/sha256-abc", file)
    put(home / ".lmstudio/models/someone/Smol-GGUF/Smol-BF16.gguf", file)
    (manifest := ollama / "manifests/registry.ollama.ai/library/smol/135m").parent.mkdir(parents=True)
    manifest.write_text(
        json.dumps({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:abc"}]})
    )
    node = lab.start("attic", "--no-mdns", "--offline", env={"OLLAMA_MODELS": str(ollama), "HOME": str(home)})
    listed = [model.id for model in node.api.models.list() if model.id.startswith(("smol:", "someone/"))]
    assert sorted(listed) == ["smol:135m", "someone/Smol-GGUF:BF16"]
    assert {node.ask(name, QUESTION).choices[0].message.content for name in [*listed, "smol"]} == {expected}


def test_two_nodes_share_a_file_given_by_its_path(lab, file, expected):
    attic, _ = lab.start_cluster("--offline", "--spread", "--model", file, attic="2GB", desk="1GB")
    wait_for(lambda: stages(attic) == [2], "both have their share")
    assert attic.ask(file.name, QUESTION).choices[0].message.content == expected
    assert "GGUF, BF16" in hearth("check", file).stdout


def test_a_variant_picks_the_one_file_to_download(lab, hub, file, expected, tmp_path):
    hub.repos["org/Smol-GGUF"] = repo = tmp_path / "repo"
    for name in ("Smol-Q4_K_M.gguf", "Smol-Q4_K_S.gguf", "mmproj-Q4_K_M.gguf", "Q8_0/Smol-Q8_0.gguf"):
        put(repo / name, file)
    node = lab.start("attic", "--no-mdns", env=using(hub, tmp_path / "cache"))
    assert node.ask("org/Smol-GGUF:q4_k_m", QUESTION).choices[0].message.content == expected
    with pytest.raises(openai.NotFoundError, match="It has Q4_K_M, Q4_K_S, Q8_0"):
        node.ask("org/Smol-GGUF:Q6_K")
    assert node.ask("org/Smol-GGUF:Q8_0", QUESTION).choices[0].message.content == expected

    def fetched():
        return [path.name for path in (tmp_path / "cache").glob("*/snapshots/**/*.gguf")]

    assert fetched() == ["Smol-Q4_K_M.gguf"]  # the other has the same weights, so its header was enough
    removed = hearth(
        "rm", "org/Smol-GGUF:Q4_K_M", "--yes", "--state-dir", node.state_dir, env=using(hub, tmp_path / "cache")
    )
    assert "Freed" in removed.stdout and not fetched()
    node.command("pull", "org/Smol-GGUF:Q8_0")
    assert fetched() == ["Smol-Q8_0.gguf"] and list((tmp_path / "cache").glob("*/refs/main"))
