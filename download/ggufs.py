"""What the name of a GGUF file says: which model, how it is quantised, and which split of how many."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_VARIANT = re.compile(
    r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,4})*|B?F16|FP?16|FP?32|MXFP4(?:_MOE)?))(?=$|[-.])", re.IGNORECASE
)
_SIDE_FILE = re.compile(r"mmproj|^(mtp|eagle\d?)[-_.]|^(?!.*q\d_).*imatrix")
_USUAL = ("latest", "q4_k_m", "q4_k", "q4", "ud-q4", "mxfp4", "iq4", "q5", "q6", "q8", "bf16", "f16")  # best first


def is_model_file(name: str) -> bool:
    """Of a split model, the first. A projector, a head that guesses or a table of statistics is no model."""
    file, split = PurePosixPath(name).name.casefold(), _SPLIT.search(name)
    return (
        file.endswith(".gguf")
        and not file.startswith(".")
        and not _SIDE_FILE.search(file)
        and (not split or int(split[1]) == 1)
    )


def splits_of(first: str) -> list[str]:
    split = _SPLIT.search(first)
    return [_SPLIT.sub(rf"-{number + 1:05}-of-\2", first) for number in range(int(split[2]))] if split else [first]


def parts_of(name: str) -> tuple[str, str]:
    """The model and the variant, such as Q4_K_M. The second is empty if the name gives none."""
    stem = _SPLIT.sub("", PurePosixPath(name).name)[: -len(".gguf")]
    if not (found := list(_VARIANT.finditer(stem))):
        return stem, ""
    return stem[: found[-1].start()] + stem[found[-1].end() :], found[-1][1]


def is_variant(own: str, asked: str) -> bool:
    """Unsloth's UD-Q4_K_M will do for Q4_K_M."""
    return own.casefold() in (asked.casefold(), f"ud-{asked.casefold()}")


def preference(variant: str, tag: str | None) -> tuple[int, int]:
    """The lower, the better it suits a request that names no variant. A `:q8` is best served by a Q8_0."""
    wanted = [tag.casefold(), *_USUAL] if tag else _USUAL
    rank = next((index for index, start in enumerate(wanted) if variant.casefold().startswith(start)), len(wanted))
    return rank, len(variant)


def choose(files: Iterable[str], variant: str | None, tag: str | None) -> str | None:
    fitting = (f for f in files if is_model_file(f) and (not variant or is_variant(parts_of(f)[1], variant)))
    return min(fitting, key=lambda file: (preference(parts_of(file)[1], tag), len(file), file), default=None)
