from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Names(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class Edition(_message.Message):
    __slots__ = ("repo", "commit", "content", "gguf", "variant")
    REPO_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    GGUF_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    repo: str
    commit: str
    content: str
    gguf: str
    variant: str
    def __init__(self, repo: _Optional[str] = ..., commit: _Optional[str] = ..., content: _Optional[str] = ..., gguf: _Optional[str] = ..., variant: _Optional[str] = ...) -> None: ...

class Listed(_message.Message):
    __slots__ = ("size_bytes", "held", "sha256")
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    SHA256_FIELD_NUMBER: _ClassVar[int]
    size_bytes: int
    held: _containers.RepeatedScalarFieldContainer[int]
    sha256: str
    def __init__(self, size_bytes: _Optional[int] = ..., held: _Optional[_Iterable[int]] = ..., sha256: _Optional[str] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("edition", "files", "digests", "parts", "complete")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Listed
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Listed, _Mapping]] = ...) -> None: ...
    EDITION_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    edition: Edition
    files: _containers.MessageMap[str, Listed]
    digests: _containers.RepeatedScalarFieldContainer[str]
    parts: _containers.RepeatedScalarFieldContainer[int]
    complete: bool
    def __init__(self, edition: _Optional[_Union[Edition, _Mapping]] = ..., files: _Optional[_Mapping[str, Listed]] = ..., digests: _Optional[_Iterable[str]] = ..., parts: _Optional[_Iterable[int]] = ..., complete: _Optional[bool] = ...) -> None: ...

class Offers(_message.Message):
    __slots__ = ("offers",)
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    offers: _containers.RepeatedCompositeFieldContainer[Offer]
    def __init__(self, offers: _Optional[_Iterable[_Union[Offer, _Mapping]]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("edition", "file", "offset", "length")
    EDITION_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    edition: str
    file: str
    offset: int
    length: int
    def __init__(self, edition: _Optional[str] = ..., file: _Optional[str] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("data", "crc32")
    DATA_FIELD_NUMBER: _ClassVar[int]
    CRC32_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    crc32: int
    def __init__(self, data: _Optional[bytes] = ..., crc32: _Optional[int] = ...) -> None: ...

class Choice(_message.Message):
    __slots__ = ("tag", "memory_bytes", "context")
    TAG_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    tag: str
    memory_bytes: int
    context: int
    def __init__(self, tag: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., context: _Optional[int] = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("id", "size_bytes", "stored_bytes", "format", "problem", "layers", "fits", "kind", "choices")
    ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    FITS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    id: str
    size_bytes: int
    stored_bytes: int
    format: str
    problem: str
    layers: str
    fits: bool
    kind: str
    choices: _containers.RepeatedCompositeFieldContainer[Choice]
    def __init__(self, id: _Optional[str] = ..., size_bytes: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., format: _Optional[str] = ..., problem: _Optional[str] = ..., layers: _Optional[str] = ..., fits: _Optional[bool] = ..., kind: _Optional[str] = ..., choices: _Optional[_Iterable[_Union[Choice, _Mapping]]] = ...) -> None: ...

class Entries(_message.Message):
    __slots__ = ("entries",)
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    def __init__(self, entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ...) -> None: ...
