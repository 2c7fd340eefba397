"""A model's text side: its vocabulary, its chat template and the tokens that end an answer.

It uses `tokenizers` directly. That follows tokenizer.json exactly and loads in a tenth of the time that the
`transformers` wrappers take, without torch.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tokenizers
from tokenizers import normalizers

from download.folder import Folder
from inference.errors import ModelError, PromptError
from inference.text.template import ChatTemplate, Message

# A Unicode noncharacter. Put inside a control token's spelling, it stops the match; the normaliser then drops it.
_BREAK = "\ufdd0"
_NO_LIMIT = 2**62
_FIRST_LOOK_CHARACTERS = 200_000
_SAMPLING_FIELDS = {"temperature": float, "top_k": int, "top_p": float, "min_p": float, "repetition_penalty": float}


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        settings = folder.read_json("tokenizer_config.json", optional=True)
        generation = folder.read_json("generation_config.json", optional=True)
        special = _special_tokens(folder.read_json("special_tokens_map.json", optional=True)) | _special_tokens(
            settings
        )
        source = _template_source(folder, settings)
        self._template = ChatTemplate(source, special) if source else None
        self._vocabulary = _load_vocabulary(folder)
        controls = [token.content for token in self._vocabulary.get_added_tokens_decoder().values() if token.special]
        self._controls = re.compile("|".join(map(re.escape, controls)) or "(?!)")

        declared = [
            folder.read_json("config.json").get("eos_token_id"),
            generation.get("eos_token_id"),
            self._vocabulary.token_to_id(special.get("eos_token", "")),
        ]
        ids = [token for entry in declared for token in (entry if isinstance(entry, list) else [entry])]
        self.end_tokens = frozenset(token for token in ids if isinstance(token, int) and token >= 0)
        # What the model's makers recommend, for requests that do not say.
        self.sampling_defaults: dict[str, Any] = {
            field: kind(generation[field])
            for field, kind in _SAMPLING_FIELDS.items()
            if isinstance(generation.get(field), int | float) and generation[field] > 0
        }

    @property
    def can_chat(self) -> bool:
        return self._template is not None

    def encode(self, text: str, limit: int = _NO_LIMIT) -> list[int]:
        """A raw prompt: control tokens in it count, and the model's own BOS is added unless it is there."""
        encoding = self._encode(text, limit, add_special_tokens=True)
        ids: list[int] = encoding.ids
        return ids[1:] if len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[0] else ids

    def encode_chat(self, messages: Sequence[Message], limit: int = _NO_LIMIT) -> list[int]:
        """Only the template writes control tokens. A message that spells one is text, and cannot end its turn."""
        if self._template is None:
            raise PromptError("This model has no chat template. Use /v1/completions, or the model's instruct version.")
        as_text = [replace(m, content=self._controls.sub(_break_apart, m.content)) for m in messages]
        ids: list[int] = self._encode(self._template.render(as_text), limit, add_special_tokens=False).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._vocabulary.decode(list(ids), skip_special_tokens=True)
        return text

    def _encode(self, text: str, limit: int, add_special_tokens: bool) -> tokenizers.Encoding:
        """Stops early at a start that is well over `limit` tokens: a pasted log would take gigabytes to finish."""
        size = _FIRST_LOOK_CHARACTERS
        while True:
            # Only the batch call lets other threads run, and a long prompt must not hold up heartbeats.
            encoding = self._vocabulary.encode_batch_fast([text[:size]], add_special_tokens=add_special_tokens)[0]
            if size >= len(text) or len(encoding) > 1.1 * limit + 100:
                return encoding
            size *= 2


def _break_apart(match: re.Match[str]) -> str:
    return _BREAK.join(match[0])


def _load_vocabulary(folder: Folder) -> tokenizers.Tokenizer:
    text = folder.read_text("tokenizer.json")
    try:
        vocabulary = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(f"{folder.path / 'tokenizer.json'} is damaged ({error}). Download it again.") from error
    vocabulary.no_truncation()
    vocabulary.no_padding()
    own = [vocabulary.normalizer] if vocabulary.normalizer else []
    vocabulary.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
    return vocabulary


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """bos_token, eos_token and the like. Each is a string, or in older files an object."""
    values = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str)}


def _template_source(folder: Folder, settings: dict[str, Any]) -> str | None:
    if folder.has("chat_template.jinja"):
        return folder.read_text("chat_template.jinja")
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
    return source if isinstance(source, str) else None
