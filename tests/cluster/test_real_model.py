"""Three nodes find each other by mDNS alone and answer as `transformers` does."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.models import SMOL, reference_chat
from tests.support.namespaces import home_network
from tests.support.nodes import Lab, wait_until_formed

MODEL, MEMORIES = f"{SMOL}:f32", {"attic": "4GB", "desk": "2GB", "shed": "2GB"}
MESSAGES, MAX_TOKENS = [{"role": "user", "content": "Why do leaves change colour in autumn?"}], 32

# A process of its own, so that it can be run on another host.
CLIENT = """
import json, sys, openai
url, key, request = sys.argv[1:]
try:
    create = openai.OpenAI(base_url=url, api_key=key, max_retries=0).chat.completions.create
    whole = create(**json.loads(request))
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in create(**json.loads(request), stream=True))
    usage = whole.usage
    print(json.dumps([whole.choices[0].message.content, usage.prompt_tokens, usage.completion_tokens, streamed]))
except openai.AuthenticationError:
    print(json.dumps("refused"))
"""


def ask(url, key, *place):
    request = json.dumps({"model": MODEL, "messages": MESSAGES, "temperature": 0, "max_tokens": MAX_TOKENS})
    return json.loads(subprocess.check_output([*place, sys.executable, "-c", CLIENT, url, key, request]))


@pytest.fixture(scope="module")
def expected(smol):
    answer = reference_chat(smol, MESSAGES, MAX_TOKENS)
    return [*answer, answer[0]]


def check_split(nodes):
    layers = nodes[0].layers(MODEL)
    assert layers["attic"] == [0, 15] and sorted(end - first for first, end in layers.values()) == [7, 8, 15]
    for node in nodes:
        assert node.layers(MODEL) == layers and len(node.children()) == 1


def test_in_separate_network_namespaces(tmp_path, expected):
    with home_network(4) as (*hosts, (phone, _)), Lab(tmp_path) as lab:
        nodes = [
            lab.start(name, "--memory", memory, "--spread", "--offline", namespace=namespace)
            for (name, memory), (namespace, _) in zip(MEMORIES.items(), hosts, strict=True)
        ]
        wait_until_formed(nodes)
        for node, (_, address) in zip(nodes, hosts, strict=True):
            url, key = node.printed(r"API: +(\S+)\s")[1], re.search(r"API key: (\S+)", node.command("status"))[1]
            assert url == f"http://{address}:8415/v1"
            assert ask(url, key, "ip", "netns", "exec", phone) == expected
        assert ask(url, "wrong", "ip", "netns", "exec", phone) == "refused"
        check_split(nodes)


def test_on_loopback(lab, expected):
    nodes = [lab.start(name, "--memory", memory, "--spread", "--offline") for name, memory in MEMORIES.items()]
    wait_until_formed(nodes)
    for node in nodes:
        assert ask(f"{node.url}/v1", "wrong") == expected
    check_split(nodes)
