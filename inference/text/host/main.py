"""The child's loop. The first line opens a tokenizer and each later one calls it; every line gets one reply."""

import json
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

from inference.text.host.failures import Offline, explain


def main() -> None:
    # The pipes move to descriptors of their own, so that the repo's prints go to the log and its input() gets nothing.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests = queue.SimpleQueue[bytes]()
    threading.Thread(target=_listen, args=(incoming, requests), daemon=True).start()

    opening = json.loads(requests.get())
    offline = Offline() if opening["offline"] else None
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    served: Any = None

    def load() -> object:
        nonlocal served
        from inference.text.host.loading import load_tokenizer  # only now, with the network shut if it is to be
        from inference.text.host.served import Served

        served = Served(load_tokenizer(opening["path"], opening["module"], opening["class_name"]))
        return served.facts(convert=opening["module"] is None)

    def answer(work: Callable[[], object]) -> None:
        try:
            reply = json.dumps({"value": work()})
        except Exception as error:  # noqa: BLE001  # a repo's code may raise anything
            reply = json.dumps({"error": explain(error, offline)})
        if offline:
            offline.refused.clear()
        sys.stdout.flush()
        outgoing.write(reply.encode() + b"\n")
        outgoing.flush()

    answer(load)
    while True:
        request = json.loads(requests.get())
        answer(partial(getattr(served, request["method"]), *request["arguments"]))


def _listen(incoming: BinaryIO, requests: queue.SimpleQueue[bytes]) -> None:
    """In a thread, so that the process ends with its parent even while the repo's code is stuck."""
    for line in incoming:
        requests.put(line)
    os._exit(0)


if __name__ == "__main__":
    try:
        main()
    except BaseException:  # noqa: BLE001  # a normal exit would wait for whatever threads the repo's code began
        traceback.print_exc()
        os._exit(1)
