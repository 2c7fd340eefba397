"""Reading a model's folder, in whichever layout it is."""

from download.errors import MissingFileError
from download.folder import Folder
from inference.checkpoints import huggingface, mistral
from inference.checkpoints.checkpoint import Checkpoint
from inference.checkpoints.gguf import reader as gguf
from inference.spec import ModelSpec


def read_spec(folder: Folder) -> ModelSpec:
    """From the config alone: a model that is refused for it downloads no weights."""
    if folder.gguf:
        return read_checkpoint(folder).spec
    return mistral.read_config(folder)[0] if _only_mistral(folder) else huggingface.read_config(folder)[0]


def read_checkpoint(folder: Folder, allow_missing_shards: bool = False) -> Checkpoint:
    """Of a folder with both layouts, Mistral's is read only if the other's weights are not there."""
    if folder.gguf:
        return gguf.read_checkpoint(folder, folder.gguf)
    if not _only_mistral(folder):
        try:
            return huggingface.read_checkpoint(folder, allow_missing_shards)
        except MissingFileError:
            if not (folder.has(mistral.CONFIG) and mistral.has_weights(folder)):
                raise
    return mistral.read_checkpoint(folder, allow_missing_shards)


def _only_mistral(folder: Folder) -> bool:
    return not folder.has(huggingface.CONFIG) and folder.has(mistral.CONFIG)
