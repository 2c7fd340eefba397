"""The one validator for model names. Nothing that passes it can leave the folder that it is joined to."""

import re
from dataclasses import dataclass

from download.errors import BadNameError

_PART = r"\w[\w.,+=() -]*"
_LONGEST_BYTES = 240  # a repo's folder in the cache must have a legal file name
_NAME = re.compile(
    rf"(?P<repo>{_PART}(?:/{_PART})?)(?:@(?P<revision>{_PART}(?:/{_PART}){{0,3}}))?(?::(?P<tag>[\w.-]{{1,32}}))?"
)


@dataclass(frozen=True)
class ModelName:
    repo: str  # a Hub id or a folder's name
    revision: str | None = None
    tag: str | None = None

    @classmethod
    def parse(cls, text: str) -> "ModelName":
        match = _NAME.fullmatch(text.strip())
        if match is None or len(text.encode(errors="replace")) > _LONGEST_BYTES:
            raise BadNameError(
                f"{text[:200]!r} is not a model name. Use a Hub id such as HuggingFaceTB/SmolLM2-360M-Instruct, "
                "optionally followed by @revision and :q4. A folder is served with `node start --model FOLDER`."
            )
        return cls(match["repo"], match["revision"], match["tag"])

    @staticmethod
    def is_repo(text: str) -> bool:
        match = _NAME.fullmatch(text)
        return (
            match is not None and match["repo"] == text.strip() and len(text.encode(errors="replace")) <= _LONGEST_BYTES
        )

    def __str__(self) -> str:
        return self.repo + (f"@{self.revision}" if self.revision else "") + (f":{self.tag}" if self.tag else "")
