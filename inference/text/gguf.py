"""The tokenizer, template and end tokens that a GGUF file holds, rebuilt with `tokenizers`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from inference.errors import ModelError
from inference.text.declared import Declared
from inference.text.standard import StandardVocabulary

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SHORT_FORMS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SHORT_FORMS}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# A file names how text is split before merging, and does not say it. Each of these is applied in turn.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = ("llama-bpe", "llama3", "llama-v3")
_QWEN2 = ("qwen2", "deepseek-r1-qwen")
_SPLITS = {
    "gpt-2": [_GPT2],
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "starcoder", "refact")},
    **{name: [_by_letters("{1,3}")] for name in (*_LLAMA3, "dbrx", "smaug-bpe")},
    **{name: [_by_letters("")] for name in _QWEN2},
    "qwen35": [_by_letters("", r"\p{L}\p{M}")],
    **{name: [_by_case("")] for name in ("tekken", "pixtral")},
    "gpt-4o": [_by_case("{1,3}", f"{_SHORT_FORMS}?")],
}
_WHOLE_WORDS_FIRST = (*_LLAMA3, "tekken", "pixtral", "gpt-4o")
# A file often names only one of the tokens that end a turn.
_ENDS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
)
_GEMMA_ENDS = ("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>")
_GEMMA3_CHAT = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role not in ('user', 'assistant') %}{{ raise_exception('Only user and assistant turns.') }}{% endif %}"
    "<start_of_turn>{{ ('model' if m.role == 'assistant' else 'user') + '\\n' + m.content | trim }}"
    "{{ '<end_of_turn>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_text_side(file: Path, metadata: Mapping[str, Any]) -> tuple[StandardVocabulary, Declared]:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if "gemma4" in (own.get("pre"), own.get("model")):  # Ollama's files misname the kind, and some deny the BOS
        own |= {"model": "gemma4", "add_bos_token": True}
    try:
        tokens: list[str] = own["tokens"]
        ids = {name: int(own[f"{name}_token_id"]) for name in ("bos", "eos", "eot", "eom") if f"{name}_token_id" in own}
        named = {f"{name}_token": tokens[token] for name, token in ids.items() if token < len(tokens)}
        added = {
            token: kind
            for token, kind in enumerate(own["token_type"].tolist() if "token_type" in own else ())
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and tokens[token]
        }
        built = _build(file, own, tokens)
        ends = {*_ENDS, *_GEMMA_ENDS} - (
            {"<|end|>"} if "<|return|>" in tokens else set()
        )  # in Harmony it ends only a message
        # Phi-3's control tokens take the space after them.
        strips = own["general.architecture"] == "phi3" and own["model"] == "llama"
        built.add_tokens(
            [
                tokenizers.AddedToken(
                    text := tokens[token],
                    special=kind != _USER_DEFINED or text in ends,
                    normalized=False,
                    rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for token, kind in added.items()
            ]
        )
        if (
            own.get("add_bos_token", own["model"] == "llama" or own.get("pre") in _WHOLE_WORDS_FIRST[:-1])
            and "bos_token" in named
        ):
            bos = {"id": "bos", "ids": [ids["bos"]], "tokens": [named["bos_token"]]}
            built.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[bos])
    except ModelError:
        raise
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(
            f"The tokenizer in {file} is missing or damaged ({error!r}). Convert the model again."
        ) from error
    end_tokens = {token for name, token in ids.items() if name != "bos"} | {
        token for token in added if tokens[token] in ends
    }
    given = {field: own.get(f"general.sampling.{key}") for key, field in _SAMPLING.items()}
    defaults = {
        f: int(v) if f == "top_k" else round(v, 6) for f, v in given.items() if isinstance(v, int | float) and v > 0
    }
    vocabulary = StandardVocabulary(
        built.to_str(), file, f"the GGUF's own, {own.get('pre') or own['model']}", named, {}
    )
    return vocabulary, Declared({}, {}, frozenset(end_tokens), defaults)


def templates_of(file: str, metadata: Mapping[str, Any]) -> list[tuple[str, str] | None]:
    """For chats and for tools, each as an origin and a source."""
    sources = (metadata.get(f"tokenizer.chat_template{name}") for name in ("", ".tool_use"))
    found = [(file, source) if isinstance(source, str) and source.strip() else None for source in sources]
    if not found[0] and file.startswith("sha256-") and metadata.get("general.architecture") == "gemma3":
        found[0] = "Gemma 3's usual one", _GEMMA3_CHAT  # Ollama keeps its own apart, in Go's language
    return found


def _build(file: Path, own: Mapping[str, Any], tokens: Sequence[str]) -> tokenizers.Tokenizer:
    kind, pre, ids = own["model"], own.get("pre"), dict[str, int]()
    for token, text in enumerate(tokens):  # every id needs a spelling of its own
        ids[f"{text}\0{token}" if text in ids or not text else text] = token
    if kind == "llama":
        merges = _merges_by_score(ids, own["scores"].tolist())
    else:
        pairs = ((text[: (cut := text.index(" ", 1))], text[cut + 1 :]) for text in own.get("merges", ()))
        merges = [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]

    if kind == "gpt2" and pre in _SPLITS:
        built = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=pre in _WHOLE_WORDS_FIRST))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[pre]]
        built.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
        built.decoder = decoders.ByteLevel()
        if pre in (*_QWEN2, "qwen35"):
            built.normalizer = normalizers.NFC()
    elif kind in ("llama", "gemma4"):
        built, spaced = (
            tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True)),
            bool(own.get("add_space_prefix", kind == "llama")),
        )
        built.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * spaced, normalizers.Replace(" ", "▁")])
        steps = [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            *[decoders.Strip(" ", 1, 0)] * spaced,
        ]
        built.decoder = decoders.Sequence(steps)
    else:
        raise ModelError(
            f"The tokenizer in {file} is of the kind {kind!r} and splits text as {pre!r}, which is not implemented. "
            "Use a newer conversion of the model, or its safetensors repo."
        )
    return built


def _merges_by_score(ids: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the piece with the highest score."""
    ranked = sorted(ids, key=lambda piece: -scores[ids[piece]])
    return [(p[:cut], p[cut:]) for p in ranked for cut in range(len(p) - 1, 0, -1) if p[:cut] in ids and p[cut:] in ids]
