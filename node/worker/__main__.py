"""The worker process. Its argument is the descriptor of its socket."""

import os
import pickle
import socket
import sys
from contextlib import suppress

from download.folder import Folder
from inference.adapters.lora import read_lora
from inference.backends.choice import make_backend
from inference.checkpoints.reader import read_checkpoint
from inference.sampling import sample
from inference.shard import Shard
from node.failures import as_failure
from node.lifeline import when_parent_ends
from node.worker.messages import LENGTH_BYTES, Failed, Load, Order, Sample, frame


class Engine:
    _shard: Shard

    def carry_out(self, order: Order) -> object:
        if isinstance(order, Load):
            checkpoint = read_checkpoint(Folder(order.folder), allow_missing_shards=True)
            adapters = [read_lora(Folder(path)) for path in order.adapters]
            self._shard = Shard(
                make_backend(order.precision, order.threads), checkpoint, order.layers, order.kv_tokens, adapters
            )
            return None
        if isinstance(order, Sample):
            return [sample(row, draw) for row, draw in zip(self._shard.logits(order.step), order.draws, strict=True)]
        return self._shard.forward(order)


def main() -> None:
    when_parent_ends(lambda: os._exit(0))
    connection, engine = socket.socket(fileno=int(sys.argv[1])), Engine()
    incoming = connection.makefile("rb")
    with suppress(ConnectionError):
        while length := incoming.read(LENGTH_BYTES):
            try:
                result = engine.carry_out(pickle.loads(incoming.read(int.from_bytes(length))))
            except Exception as error:  # noqa: BLE001
                failure = as_failure(error)
                result = Failed(failure.kind, failure.message)
            connection.sendall(frame(result))
    os._exit(0)  # the kernels' threads do not stop for an orderly exit


if __name__ == "__main__":
    main()
