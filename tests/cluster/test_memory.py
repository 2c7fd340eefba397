import re
import sys
from pathlib import Path

import pytest

from tests.support.models import SMOL_LARGE, fetch
from tests.support.nodes import wait_for
from tests.support.shards import backend_for

MEMORY_BYTES = 1_400_000_000  # the weights alone are 3.4 GB


def peak_bytes(node):
    """The kernel's own high-water marks, for the daemon and its one worker."""
    (worker,) = node.children()
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in (node.process.pid, worker.pid))
    return sum(1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_three_nodes_too_small_for_a_model_serve_it_within_their_memory(lab, tiny):
    fetch(SMOL_LARGE)
    backend_for("bf16")  # so that no compiler inflates the baseline
    memories = dict.fromkeys(("attic", "desk", "shed"), MEMORY_BYTES)

    empty = lab.start_cluster("--models-dir", tiny.parent, "--spread", **memories)
    empty[0].ask("tiny:bf16")  # a third of a megabyte of weights
    baselines = [peak_bytes(node) for node in empty]
    print(f"with no weights: {max(baselines) / 1e6:.0f} MB")
    assert [node.stop() for node in empty] == [0, 0, 0]

    nodes = lab.start_cluster("--offline", **memories)
    story = "The lighthouse keeper, whose name was Ines, kept a careful log of every ship. " * 16  # several full steps
    answer = nodes[0].ask(SMOL_LARGE, f"{story}\nWhat was the keeper's name?", max_tokens=16)
    assert "Ines" in answer.choices[0].message.content and answer.usage.prompt_tokens > 256

    (model,) = wait_for(lambda: nodes[0].cluster()["models"], "it is listed")
    leases = {stage["name"]: stage["memory_bytes"] for stage in model["stages"]}
    for name, node, baseline in zip(memories, nodes, baselines, strict=True):
        first, end = node.layers(SMOL_LARGE)[name]
        untouched_bytes = (end - first) * 8192 * (model["context"] - 512)  # of the KV pool, at 8 kB a layer and token
        used_bytes = peak_bytes(node) - baseline
        print(
            f"{name}: {used_bytes / 1e6:.0f} MB used, {(used_bytes + untouched_bytes) / 1e6:.0f} MB with a full cache"
        )
        assert MEMORY_BYTES / 2 < used_bytes < MEMORY_BYTES - untouched_bytes and leases[name] <= MEMORY_BYTES
