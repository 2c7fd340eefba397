"""The HTTP layer on a real socket, over a scripted service. tests/cluster has it over real nodes."""

import asyncio

import aiohttp
import anthropic
import numpy as np
import ollama
import openai
import pytest
from aiohttp import web

from api.app import make_app, serving
from api.errors import Failure, Kind
from api.guard import Guard
from api.service import Card, Embeddings, Finished, Pulled, Started
from inference.request import Finish
from inference.text.speech.parts import Text


class Scripted:
    """Its script has events, failures to raise, and pauses in seconds."""

    def __init__(self):
        self.script = [Started("m", 3), Text("Hel"), Text("lo"), Finished(Finish.STOP, 2)]
        self.requests, self.ended = [], asyncio.Event()

    async def generate(self, request):
        self.requests.append(request)
        try:
            for step in self.script:
                if isinstance(step, Exception):
                    raise step
                if isinstance(step, float):
                    await asyncio.sleep(step)
                else:
                    yield step
        finally:
            self.ended.set()

    async def count_tokens(self, request):
        return 3

    async def embed(self, name, texts, truncate):
        return Embeddings("e", np.ones((len(texts), 4), np.float32), 1)

    async def models(self):
        return [Card("org/m")]

    async def describe(self, name):
        if not name.startswith("org/m"):
            raise Failure(Kind.NOT_FOUND, "no such model")
        return Card(name)

    async def pull(self, name):
        yield Pulled(1, 2)

    async def load(self, name):
        pass

    unload = load

    urls = ("http://192.0.2.7:8415",)

    async def invite(self, caller):
        return {"code": "12345"}

    async def cluster(self):
        return {}

    async def trouble(self):
        return "attic is gone"


@pytest.fixture
async def service():
    service = Scripted()
    service.app = make_app(service, Guard("secret", frozenset({"http://app.example"})), service)
    async with serving(service.app) as runner:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        service.port = runner.addresses[0][1]
        service.url = f"http://127.0.0.1:{service.port}"
        yield service


@pytest.fixture
async def http(service):
    async with aiohttp.ClientSession(service.url) as session:
        yield session


@pytest.fixture
async def official(service):
    async with openai.AsyncOpenAI(base_url=f"{service.url}/v1", api_key="wrong", max_retries=0) as client:
        yield client


@pytest.fixture
async def claude(service):
    async with anthropic.AsyncAnthropic(base_url=service.url, api_key="wrong", max_retries=0) as client:
        yield client


@pytest.fixture
async def llama(service):
    async with ollama.AsyncClient(service.url) as client:
        yield client
