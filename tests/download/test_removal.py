"""What `node rm` takes from a Hugging Face cache, and what it leaves."""

import hashlib

import pytest

from download.library import Library
from download.names import ModelName
from download.removal import removals

MAIN, PINNED = "a" * 40, "b" * 40
GGUFS = {"m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-BF16.gguf"}
PLAIN = {"config.json", "model.safetensors"}


@pytest.fixture
def repo(tmp_path):
    repo = tmp_path / "cache/models--org--m"
    for folder in ("blobs", "refs", f"snapshots/{MAIN}", f"snapshots/{PINNED}"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs/main").write_text(MAIN)
    for commit, name in [*((MAIN, name) for name in GGUFS | PLAIN), *((PINNED, name) for name in PLAIN)]:
        (blob := repo / "blobs" / hashlib.sha256((commit + name).encode()).hexdigest()).write_text("x" * 10)
        (repo / "snapshots" / commit / name).symlink_to(f"../../blobs/{blob.name}")
    return repo


def remove(repo, name):
    """The bytes said to be freed, and the files that are named as left."""
    found = removals(Library(caches=[repo.parent], apps=[]), ModelName.parse(name))
    for one in found:
        if one.carry_out:
            one.carry_out()
    return sum(one.freed_bytes for one in found), {one.path.name for one in found if not one.carry_out}


def left(repo, commit):
    return {file.name for file in repo.glob(f"snapshots/{commit}/*") if file.exists()}


@pytest.mark.parametrize(
    ("name", "gone"),
    [
        ("org/m:q8", {"m-Q8_0.gguf"}),
        ("org/m:bf16", {"m-BF16.gguf"}),
        ("org/m:BF16", {"m-BF16.gguf"}),
        ("org/m:Q4_K_M", {"m-Q4_K_M.gguf"}),
        ("org/m@main:f32", PLAIN),
        ("org/m@main", GGUFS | PLAIN),
        ("org/m:Q5_K_M", set()),
    ],
)
def test_only_what_the_name_means_goes(repo, name, gone):
    assert remove(repo, name) == (10 * len(gone), set())
    assert (left(repo, MAIN), left(repo, PINNED)) == ((GGUFS | PLAIN) - gone, PLAIN)


@pytest.mark.parametrize("name", ["org/m", "org/m@main"])
def test_what_people_have_added_stays_and_is_named(repo, tmp_path, name):
    (mine := tmp_path / "mine.gguf").write_text("mine")
    (repo / "snapshots" / MAIN / "m-Q6_K.gguf").symlink_to(mine)
    (repo / "snapshots" / MAIN / "notes.txt").write_text("notes")
    assert remove(repo, name)[1] == left(repo, MAIN) == {"m-Q6_K.gguf", "notes.txt"} and mine.read_text() == "mine"
