"""Model files between nodes: both ends of proto/files.proto. The calling end blocks, and runs in threads."""

import asyncio
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import partial
from typing import TypeVar

import grpc

from download.editions import Edition
from download.errors import DownloadError, PassingError, TransferError
from download.places import Copy
from download.ranges import cut, merged
from download.sources import Listed, Offer
from networking.channels import open_blocking_channel
from networking.membership import Member
from networking.network import Network
from networking.wire import cluster_pb2
from networking.wire import files_pb2 as wire
from networking.wire.files_pb2_grpc import FilesStub
from node.models.fetcher import Offered
from node.models.inventory import Choice, Entry
from node.models.sharing import MOST_READ_BYTES, Sharing
from node.threads import in_background, started
from node.transport.codec import FAILURE_KEY
from node.transport.service import Context, reporting

T = TypeVar("T")
_LISTING_S, _READING_S = 30, 120  # for a disk that hangs; a node that falls silent is noticed much sooner


class FilesService:
    def __init__(self, sharing: Sharing, inventory: Callable[[], Mapping[Copy, Entry]]) -> None:
        self._sharing, self._inventory = sharing, inventory
        self._readers = ThreadPoolExecutor(2)  # its own, so that no request waits for a thread behind a transfer

    async def List(self, asked: wire.Names, context: Context) -> wire.Offers:
        async with reporting(context):
            return wire.Offers(
                offers=map(_write_offer, await in_background(lambda: self._sharing.offers(asked.names[:4])))
            )

    async def Read(self, span: wire.Span, context: Context) -> wire.Chunk:
        def read() -> wire.Chunk:
            data = self._sharing.read(span.edition, span.file, span.offset, span.length)
            return wire.Chunk(data=data, crc32=zlib.crc32(data))

        async with reporting(context):
            return await asyncio.wrap_future(self._readers.submit(read))

    async def Inventory(self, _: wire.Names, context: Context) -> wire.Entries:
        async with reporting(context):
            entries = await in_background(self._inventory) if self._sharing.serves else {}
            return wire.Entries(entries=[wire.Entry(**asdict(entry)) for entry in entries.values()])


class PeerFiles:
    def __init__(self, network: Callable[[], Network | None]) -> None:
        self._network = network

    def offers(self, names: Sequence[str]) -> list[Offered]:
        def ask(name: str, stub: FilesStub) -> Iterator[Offered]:
            for message in stub.List(wire.Names(names=names), timeout=_LISTING_S).offers:
                with suppress(DownloadError):
                    yield (offer := _read_offer(message)), PeerSource(name, stub, offer)

        return list(self._of_each(ask))

    def inventories(self) -> list[tuple[str, Entry]]:
        def ask(name: str, stub: FilesStub) -> Iterator[tuple[str, Entry]]:
            for one in stub.Inventory(wire.Names(), timeout=_LISTING_S).entries:
                yield name, _read_entry(one)

        return list(self._of_each(ask))

    def _of_each(self, ask: Callable[[str, FilesStub], Iterator[T]]) -> Iterator[T]:
        """The nearest first. A channel lasts for as long as something refers to its stub."""
        if not (network := self._network()):
            return

        def answer(member: Member) -> list[T]:
            with suppress(grpc.RpcError):
                return list(
                    ask(member.hello.name, FilesStub(open_blocking_channel(member.address, network.membership.key)))
                )
            return []

        members = sorted(dict(network.membership.members).values(), key=lambda member: -member.meter.bytes_per_s)
        for future in [started(partial(answer, member)) for member in members]:
            yield from future.result()


class PeerSource:
    tries = 4

    def __init__(self, name: str, stub: FilesStub, offer: Offer) -> None:
        self.name, self._stub, self._offer, self._edition = name, stub, offer, offer.edition.id

    def look(self, file: str) -> Listed | None:
        return self._offer.files.get(file)

    def names(self) -> list[str]:
        return list(self._offer.files)

    def read(self, file: str, span: range, skipping: bool = False) -> Iterator[bytes]:
        for part in cut([span], MOST_READ_BYTES):
            try:
                asked = wire.Span(edition=self._edition, file=file, offset=part.start, length=len(part))
                chunk = self._stub.Read(asked, timeout=_READING_S)
            except grpc.RpcError as error:
                told = next((one.value for one in error.trailing_metadata() or () if one.key == FAILURE_KEY), None)
                if isinstance(told, bytes):
                    cause = cluster_pb2.Failure.FromString(told).message
                    raise TransferError(f"{self.name} could not send {file}: {cause}") from error
                raise PassingError(f"{self.name} was lost while it sent {file}. Check that it is awake.") from error
            if len(data := chunk.data) != len(part) or zlib.crc32(data) != chunk.crc32:
                raise PassingError(f"{file} arrives damaged from {self.name}. Check that machine's memory and disk.")
            yield data


def _write_offer(offer: Offer) -> wire.Offer:
    files = {
        name: wire.Listed(
            size_bytes=one.size_bytes, held=[end for r in one.held for end in (r.start, r.stop)], sha256=one.sha256
        )
        for name, one in offer.files.items()
    }
    edition = wire.Edition(**vars(offer.edition))
    return wire.Offer(edition=edition, files=files, digests=offer.digests, parts=offer.parts, complete=offer.complete)


def _read_offer(message: wire.Offer) -> Offer:
    edition = Edition(**{field.name: getattr(message.edition, field.name) for field in fields(Edition)})
    files = {
        name: Listed(one.size_bytes, merged(map(range, one.held[::2], one.held[1::2])), one.sha256)
        for name, one in message.files.items()
    }
    return Offer(edition, files, tuple(message.digests), frozenset(message.parts), message.complete)


def _read_entry(message: wire.Entry) -> Entry:
    told = {field.name: getattr(message, field.name) for field in fields(Entry)}
    choices = tuple(Choice(one.tag, one.memory_bytes, one.context) for one in message.choices)
    return replace(Entry(**told), fits=message.fits if message.HasField("fits") else None, choices=choices)
