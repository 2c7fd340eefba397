"""Time Hearth and llama.cpp turn about, over HTTP, with the same requests and the same number of threads."""

import argparse
import json
import platform
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from download.folder import Folder
from download.library import Library
from download.names import ModelName
from inference.text.opening import open_tokenizer
from node.resources import default_threads

PREFILL_TOKENS, DECODE_PROMPT_TOKENS, DECODE_TOKENS = 512, 32, 128
TEXT = Path(__file__).resolve().parents[1] / "LICENSE"  # real prose that every checkout has
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    model: str

    def complete(self, prompt: Sequence[int] | str, max_tokens: int) -> tuple[float, float, dict[str, Any]]:
        """Seconds to the first token, seconds from there to the last, and the usage."""
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            "cache_prompt": False,
        }
        request = urllib.request.Request(
            f"{self.url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        start, times, usage = time.perf_counter(), [], dict[str, Any]()
        with _OPENER.open(request) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    times.append(time.perf_counter())
                    usage = json.loads(line.removeprefix(b"data: ")).get("usage") or usage
        return times[0] - start, times[-1] - times[0], usage

    def prefill_rate(self, tokens: Sequence[int]) -> float:
        first_s, _, usage = self.complete(tokens[:PREFILL_TOKENS], 1)
        if usage["prompt_tokens"] != PREFILL_TOKENS or usage.get("prompt_tokens_details", {}).get("cached_tokens"):
            sys.exit(f"{self.name} did not compute the whole prompt: {usage}")
        return PREFILL_TOKENS / first_s

    def decode_rate(self, tokens: Sequence[int]) -> float:
        _, rest_s, usage = self.complete(tokens[:DECODE_PROMPT_TOKENS], DECODE_TOKENS)
        if usage["completion_tokens"] < DECODE_TOKENS // 8:
            sys.exit(f"{self.name} stopped too soon to be timed: {usage}")
        return float(usage["completion_tokens"] - 1) / rest_s


@contextmanager
def serving(name: str, model: str, command: Sequence[object], port_option: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Server(name, f"http://127.0.0.1:{port}", model)
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*map(str, command), port_option, str(port)], stdout=log, stderr=log)
        try:
            while not _is_up(server):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{name} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            server.complete("To warm up, it reads this and says a few words:", 16)
            yield server
        finally:
            process.terminate()
            process.wait()


def _is_up(server: Server) -> bool:
    try:
        _OPENER.open(f"{server.url}/health").close()
    except OSError:
        return False
    return True


def measure(servers: Sequence[Server], tokens: Sequence[int], rounds: int) -> None:
    rates: dict[tuple[str, str], list[float]] = {}
    for number in range(rounds):
        text = tokens[64 + 97 * number % (len(tokens) - PREFILL_TOKENS - 64) :]  # a new prompt each round
        for work, rate in (("decode", Server.decode_rate), ("prefill", Server.prefill_rate)):
            for server in servers[:: -1 if number % 2 else 1]:
                rates.setdefault((work, server.name), []).append(rate(server, text))
        print(f"round {number + 1}:", ", ".join(f"{' '.join(key)} {values[-1]:.1f}" for key, values in rates.items()))
    print(f"\n| Tokens a second | {' | '.join(server.name for server in servers)} | Ratio |\n|---|---|---|---|")
    for work in ("decode", "prefill"):
        ours, theirs = (rates[work, server.name] for server in servers)
        cells = [f"{statistics.median(r):.1f} ({min(r):.1f}–{max(r):.1f})" for r in (ours, theirs)]
        print(f"| {work} | {' | '.join(cells)} | {statistics.median(ours) / statistics.median(theirs):.2f}× |")


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder that holds llama-server, built for this CPU")
    parser.add_argument("gguf", type=Path, help="the same model as a Q4_0 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct:q4")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for file in (options.llama_cpp / "llama-server", options.gguf):
        if not file.is_file():
            parser.error(f"{file} does not exist; docs/performance.md says how to make it")

    threads = ["--threads", options.threads]
    with tempfile.TemporaryDirectory() as state:
        ours = [sys.executable, "-m", "node.cli", "start", "--interface", "lo", "--no-mdns", "--state-dir", state]
        theirs = [options.llama_cpp / "llama-server", "--model", options.gguf, "--host", "127.0.0.1", "--parallel", 1]
        with (
            serving("Hearth", options.model, [*ours, *threads, "--context", 2048], "--api-port") as hearth,
            serving("llama.cpp", options.model, [*theirs, *threads, "--ctx-size", 2048], "--port") as llama,
        ):
            folder = Folder(Library().find(ModelName.parse(options.model))[0].path)
            print(f"{options.model} against {options.gguf.name}, {options.threads} threads of {cpu_name()}")
            measure(
                [hearth, llama],
                open_tokenizer(folder, name=options.model).encode(" ".join(TEXT.read_text().split())),
                options.rounds,
            )


if __name__ == "__main__":
    main()
