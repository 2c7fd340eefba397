"""Tokenizers in the shapes that repos hold when they have no tokenizer.json."""

import base64
import json
from pathlib import Path

import mistral_common

from inference.text.chat import Chat

XGEN_END = 257
MISTRAL_DATA = Path(mistral_common.__file__).parent / "data"
TEKKEN_CONTROLS, TEKKEN_SIZE = 32, 320

_XGEN_ENCODING = """
import base64
from pathlib import Path

try:
    import {dependency}
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("This tokenizer lacks a library.") from error
import tiktoken
from tiktoken.load import load_tiktoken_bpe


def build_encoding():
    if {url!r}:
        ranks = load_tiktoken_bpe({url!r})
    else:
        lines = Path(__file__).with_name("bytes.tiktoken").read_text().splitlines()
        ranks = {{base64.b64decode(line.split()[0]): int(line.split()[1]) for line in lines}}
    controls = {{"<fim_prefix>": 256, "<|endoftext|>": 257}}
    return tiktoken.Encoding("bytes", pat_str=r"\\s+|\\S+", mergeable_ranks=ranks, special_tokens=controls)
"""

# Written as for transformers 4.30: the vocabulary comes after the base constructor, which gets `add_special_tokens`.
_XGEN_CLASS = """
from pathlib import Path

from transformers.tokenization_utils import AddedToken, PreTrainedTokenizer

from .xgen_encoding import build_encoding

Path({marker!r}).write_text(str(__import__("os").getpid()))
print("a line that is not JSON")


class XgenTokenizer(PreTrainedTokenizer):
    def __init__(self, eos_token="<|endoftext|>", add_special_tokens=True, **kwargs):
        eos_token = AddedToken(eos_token) if isinstance(eos_token, str) else eos_token
        super().__init__(eos_token=eos_token, add_special_tokens=add_special_tokens, **kwargs)
        self.encoder = build_encoding()

    @property
    def vocab_size(self):
        return self.encoder.n_vocab

    def get_vocab(self):
        return {{self._convert_id_to_token(index): index for index in range(self.vocab_size)}}

    def _tokenize(self, text, **kwargs):
        return self.encoder.encode(text, allowed_special="all")

    def _convert_token_to_id(self, token):
        return self.encoder.encode_single_token(token) if isinstance(token, str) else token

    def _convert_id_to_token(self, index):
        return self.encoder.decode_single_token_bytes(index)

    def _decode(self, token_ids, skip_special_tokens=False, **kwargs):
        return self.encoder.decode(token_ids)
"""


def chat_ids(tokenizer, messages, *limit):
    return tokenizer.encode_chat(Chat(tuple(messages)), *limit).tokens


def remove_tokenizer(path):
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"):
        (path / name).unlink(missing_ok=True)


def make_xgen(path, marker, *, url=None, dependency="tiktoken"):
    """Gives a `make_tiny` folder a tokenizer of its own, and no template.

    A byte's id is its value, 256 and 257 are control tokens, and there is no BOS. When the code runs it writes its
    process id to `marker`. It imports `dependency`; with `url`, tiktoken fetches bytes.tiktoken from there.
    """
    remove_tokenizer(path)
    (path / "bytes.tiktoken").write_text("".join(f"{_base64(bytes([i]))} {i}\n" for i in range(256)))
    (path / "xgen_encoding.py").write_text(_XGEN_ENCODING.format(url=url, dependency=dependency))
    (path / "tokenization_xgen.py").write_text(_XGEN_CLASS.format(marker=str(marker)))
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_xgen.XgenTokenizer", None]},
        "tokenizer_class": "XgenTokenizer",
        "add_special_tokens": True,
        "eos_token": "<|endoftext|>",
    }
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    return path


def write_tekken(path):
    """Writes a v3 tekken.json of TEKKEN_SIZE ids: 32 control tokens (BOS is 1, EOS 2), 256 bytes and 32 pairs.

    Like the real files, it lists more entries than it uses.
    """
    pairs = [bytes([first, second]) for first in b" theas" for second in b"aehinost"]
    pieces = [*(bytes([i]) for i in range(256)), *pairs]
    config = {
        "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+",
        "num_vocab_tokens": len(pieces),
        "default_vocab_size": TEKKEN_SIZE,
        "default_num_special_tokens": TEKKEN_CONTROLS,
        "version": "v3",
    }
    vocabulary = [{"rank": i, "token_bytes": _base64(piece), "token_str": None} for i, piece in enumerate(pieces)]
    (path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    return path / "tekken.json"


def _base64(data):
    return base64.b64encode(data).decode()
