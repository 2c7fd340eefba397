"""Finds out which kind of tokenizer a folder holds, and opens it."""

import shlex

from download.errors import MissingFileError
from download.folder import Folder
from inference.checkpoints.gguf.header import read_header
from inference.errors import ModelError
from inference.text.declared import Declared, find_template, read_declared, template_in
from inference.text.gguf import read_text_side, templates_of
from inference.text.hosted import HostedVocabulary
from inference.text.own_code import STOCK_FILES, OwnClass, fetch_code, fetch_vocabulary_files, find_own_class
from inference.text.prompts import ChatFormat
from inference.text.standard import StandardVocabulary
from inference.text.template import ChatTemplate
from inference.text.tokenizer import Tokenizer
from inference.text.vocabulary import Vocabulary

_OVERRIDE = "--chat-template"
# A folder that fetches is not listed, so each name is asked for.
_MISTRAL_FILES = ("tekken.json", *(f"tokenizer.model.{version}" for version in ("v7", "v7m1", "v3", "v2", "v1")))
_CLASS_BY_FILE = {"tokenizer.model": "LlamaTokenizer", "vocab.json": "GPT2Tokenizer"}


def open_tokenizer(
    folder: Folder,
    *,
    name: str,
    template: str | None = None,
    adapters_template: tuple[str, str] | None = None,
    trust_code: bool = False,
    offline: bool = False,
) -> Tokenizer:
    """`name` is the model's, for messages. `template` is Jinja source that replaces the model's own way to chat.

    So does `adapters_template`, an origin and a source, unless there is a `template`.
    """
    override = adapters_template if template is None else (_OVERRIDE, template)
    vocabulary: Vocabulary
    if folder.gguf:
        metadata = read_header(folder, folder.gguf).metadata
        vocabulary, declared = read_text_side(folder.path / folder.gguf, metadata)
        found, for_tools = templates_of(folder.gguf, metadata)
        return _with_templates(vocabulary, declared, *((override, None) if override else (found, for_tools)))

    declared = read_declared(folder)
    # Even if overridden: a download must be whole for the next start too.
    found, for_tools = find_template(folder), find_template(folder, "tool_use")
    if own := find_own_class(folder):
        vocabulary = _open_own(folder, name, own, trust_code, offline)
    elif folder.has("tokenizer.json") and (found or not _mistral_file(folder)):  # that file can stand in for a template
        text = folder.read_text("tokenizer.json")
        vocabulary = StandardVocabulary(text, folder.path / "tokenizer.json", "tokenizer.json", {}, declared.added)
    elif file := _mistral_file(folder):
        from inference.text.mistral import MistralVocabulary  # slow to import, and few models need it

        vocabulary = mistral = MistralVocabulary(folder, file)
        if override is None:
            return Tokenizer(mistral, declared, ChatFormat(file, mistral.write_chat, " ".join(mistral.controls)))
    elif file := _stock_file(folder):
        vocabulary = _open_stock(folder, name, file)
    else:
        raise MissingFileError(
            f"{folder.path} has no tokenizer: no tokenizer.json, tekken.json, tokenizer.model or vocab.json. "
            f"Download {name} again, or copy its tokenizer's files there."
        )
    return _with_templates(vocabulary, declared, *((override, None) if override else (found, for_tools)))


def _with_templates(
    vocabulary: Vocabulary, declared: Declared, chat: tuple[str, str] | None, for_tools: tuple[str, str] | None
) -> Tokenizer:
    """Each is an origin and a source."""

    def compiled(origin: str, source: str) -> ChatFormat:
        return ChatFormat(origin, ChatTemplate(source, {**vocabulary.named, **declared.named}, origin).render, source)

    return Tokenizer(vocabulary, declared, *(compiled(*one) if one else None for one in (chat, for_tools)))


def has_tokenizer(folder: Folder) -> bool:
    return bool(
        folder.gguf
        or folder.has("tokenizer.json")
        or find_own_class(folder)
        or _mistral_file(folder)
        or _stock_file(folder)
    )


def read_override(folder: Folder, file: str) -> str:
    """The template in a file of Jinja, or in another model's tokenizer_config.json or chat_template.json."""
    source = (template_in(folder.read_json(file)) or "") if file.endswith(".json") else folder.read_text(file)
    ChatTemplate(source, {}, _OVERRIDE)
    if "messages" not in source:  # every chat would get the same prompt
        raise ModelError(
            f"{folder.path / file} holds no template that uses `messages`. "
            f"Give {_OVERRIDE} a file of Jinja, or a JSON file with a chat_template."
        )
    return source


def _mistral_file(folder: Folder) -> str | None:
    native = folder.has("params.json")
    file = next(filter(folder.has, _MISTRAL_FILES), None)
    # Mistral's first models call theirs tokenizer.model, as other makers do, but have no tokenizer_config.json.
    if not file and native and folder.has("tokenizer.model") and not folder.has("tokenizer_config.json"):
        return "tokenizer.model"
    return file


def _stock_file(folder: Folder) -> str | None:
    return next(filter(folder.has, STOCK_FILES), None)


def _open_own(folder: Folder, name: str, own: OwnClass, trust_code: bool, offline: bool) -> Vocabulary:
    if not trust_code:
        raise ModelError(
            f"The tokenizer of {name}, {own.name}, is Python code in the model's repo ({own.file}). If that code is "
            f"to be trusted, the node's owner must start it with `--trust-remote-code {shlex.quote(name)}`."
        )
    fetch_code(folder, own)
    return HostedVocabulary(folder.path, name, own.module, own.name, offline)


def _open_stock(folder: Folder, name: str, file: str) -> Vocabulary:
    fetch_vocabulary_files(folder)
    if file == "vocab.json" and not folder.has("merges.txt"):
        raise MissingFileError(f"{folder.path / 'merges.txt'} is missing. Download {name} again, or copy it there.")
    configs = (folder.read_json(config, optional=True) for config in ("tokenizer_config.json", "config.json"))
    declared = next((str(c["tokenizer_class"]) for c in configs if c.get("tokenizer_class")), None)
    class_name = declared or _CLASS_BY_FILE.get(file, "AutoTokenizer")
    hosted = HostedVocabulary(folder.path, name, None, class_name, offline=True)
    if hosted.converted is None:
        return hosted
    hosted.close()
    return StandardVocabulary(hosted.converted, folder.path / file, f"{file}, as {class_name}", hosted.named, {})
