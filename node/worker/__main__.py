"""The worker process. Its argument is the descriptor of its socket."""

import logging
import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from download.partial import open_folder
from inference.adapters.lora import read_lora
from inference.backends.choice import make_backend
from inference.backends.probe import free_bytes
from inference.checkpoints.encoder import read_dense, read_encoder
from inference.checkpoints.reader import read_checkpoint
from inference.constraints import Constraints
from inference.pools import agreed_dtype
from inference.request import Lexicon
from inference.sampling import sample_rows
from inference.shard import Shard
from inference.speculation.draft import DraftModel
from inference.step import Step
from node.failures import as_failure
from node.lifeline import when_parent_ends
from node.resources import allow_many_open_files
from node.worker.messages import (
    LENGTH_BYTES,
    Draft,
    Embed,
    Failed,
    LayerLoaded,
    Load,
    LoadEncoder,
    Order,
    Sample,
    frame,
)

if TYPE_CHECKING:
    from inference.backends.encoder import Encoder


class Engine:
    """Holds a stage of a language model, or an encoder."""

    _shard: Shard
    _encoder: "Encoder"
    _draft: DraftModel | None = None
    free_bytes: int | None = None  # on its device, before the load

    def __init__(self, on_layer: Callable[[], None]) -> None:
        self._constraints, self._on_layer = Constraints(), on_layer

    def carry_out(self, order: Order) -> object:
        match order:
            case Step():
                return self._shard.forward(order)
            case Sample():
                return sample_rows(self._shard.logits(order.step), order.draws, self._constraints)
            case Draft():
                return self._guess(order)
            case Embed():
                return self._encoder.embed(order.texts, order.truncate)
            case Load():
                self._load(order)
            case Lexicon():
                self._constraints.learn(order)
            case LoadEncoder():
                from inference.backends.encoder import Encoder  # which brings torch

                spec = read_encoder(folder := open_folder(order.folder))
                self._encoder = Encoder(folder, spec, read_dense(folder, spec), order.threads)
        return None

    def _load(self, order: Load) -> None:
        self.free_bytes = free_bytes(order.pool)
        checkpoint = read_checkpoint(open_folder(order.folder), allow_missing_shards=True)
        adapters = [read_lora(open_folder(path)) for path in order.adapters]
        backend = make_backend(order.precision, order.threads, order.cache_bytes, order.pool, order.dtype)
        self._shard = Shard(backend, checkpoint, order.layers, order.kv_tokens, order.slots, adapters, self._on_layer)
        if order.draft:
            folder, precision, context = order.draft
            with self._dispensable():
                dtype = agreed_dtype([order.pool], precision)
                backend = make_backend(precision, order.threads, order.cache_bytes, order.pool, dtype)
                self._draft = DraftModel(
                    backend, read_checkpoint(open_folder(folder)), context, checkpoint.spec.vocabulary
                )

    def _guess(self, order: Draft) -> tuple[tuple[int, ...], float]:
        with self._dispensable():
            if self._draft:
                return self._draft.guess(order.tokens, order.count)
        return (), 0

    @contextmanager
    def _dispensable(self) -> Iterator[None]:
        """The model goes on without its draft model."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self._draft = None
            logging.getLogger("hearth").warning("--draft is not used. %s", as_failure(error).message)


def main() -> None:
    when_parent_ends(lambda: os._exit(0))
    allow_many_open_files()
    connection = socket.socket(fileno=int(sys.argv[1]))
    engine = Engine(on_layer=lambda: connection.sendall(frame(LayerLoaded())))
    incoming = connection.makefile("rb")
    with suppress(ConnectionError):
        while length := incoming.read(LENGTH_BYTES):
            try:
                result = engine.carry_out(pickle.loads(incoming.read(int.from_bytes(length))))
            except Exception as error:  # noqa: BLE001
                failure = as_failure(error)
                result = Failed(failure.kind, failure.message, engine.free_bytes)
            connection.sendall(frame(result))
    os._exit(0)  # the kernels' threads do not stop for an orderly exit


if __name__ == "__main__":
    main()
