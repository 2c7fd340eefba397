"""What a download is pinned to, and which files may pass between nodes."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from download.errors import DamagedFileError
from download.names import ModelName

_NAME = r"\w[\w.,+=() -]{0,150}"
_WEIGHTS = re.compile(
    rf"(?:\d+_\w+/)?(?:{_NAME}\.(?:safetensors|gguf)|(?:pytorch_|adapter_|gptq_)?model[\w.-]{{0,80}}\.bin)", re.I
)
# No code, and nothing else that may lie in the same folder.
_SETTINGS = re.compile(
    r"(?:(?:\d+_\w+/)?config|params|modules|tekken|tokenizer|vocab|special_tokens_map|added_tokens|chat_template"
    r"|config_sentence_transformers|(?:generation|adapter|quantize|quant|tokenizer|sentence_\w+)_config"
    rf"|{_NAME}\.(?:safetensors|bin)\.index)\.json"
    r"|(?:chat_template|additional_chat_templates/\w+)\.jinja|(?:vocab|merges)\.txt"
    r"|(?:tokenizer|spiece|sentencepiece\.bpe)\.model(?:\.v\w+)?"
)


@dataclass(frozen=True)
class Edition:
    """Files that never change. Bytes of one edition can be put together, wherever each came from."""

    repo: str
    commit: str = ""  # on the Hub
    content: str = ""  # else a digest of the files
    gguf: str = ""  # the first file's path in the repo, if the model is a GGUF
    variant: str = ""

    def __post_init__(self) -> None:
        """It may come from a peer, and its fields become parts of paths."""
        if not (
            ModelName.is_repo(self.repo)
            and re.fullmatch(r"[0-9a-f]{40}" if self.commit else r"[0-9a-f]{1,64}", self.commit or self.content)
            and re.fullmatch(rf"(?:(?:{_NAME}/){{0,3}}{_NAME}\.(?i:gguf))?", self.gguf)
            and re.fullmatch(r"[\w.-]{0,80}", self.variant)
        ):
            raise DamagedFileError(f"{self.repo[:100]!r} has a name or a file name that cannot be used. Rename it.")

    @property
    def id(self) -> str:
        return hashlib.sha256(repr((self.repo.casefold(), self.commit, self.content, self.gguf)).encode()).hexdigest()[
            :16
        ]

    @property
    def is_on_hub(self) -> bool:
        return bool(self.commit) and "/" in self.repo

    def in_repo(self, name: str) -> str:
        """A GGUF's splits may lie in a folder of their own."""
        return str(PurePosixPath(self.gguf).parent / name)


def is_weights(name: str) -> bool:
    """Such a file is fetched by ranges. Any other is small, and is fetched whole."""
    return bool(_WEIGHTS.fullmatch(name))


def may_pass(name: str) -> bool:
    """From one node to another. Both ask."""
    return is_weights(name) or bool(_SETTINGS.fullmatch(name))
