"""Every message gives the cause and the remedy."""

import re

# As torch says it on the CPU, CUDA, ROCm and MPS; then Triton, cuBLAS and MLX. They have no type in common.
_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|out of memory|_STATUS_ALLOC_FAILED|malloc\]|Insufficient Memory", re.I
)


class InferenceError(Exception):
    pass


class ModelError(InferenceError):
    """The model's files are inconsistent, or describe arithmetic that is not implemented."""


class EncoderError(ModelError):
    """A language model was wanted, and this one makes embeddings."""


class PromptError(InferenceError):
    """The model cannot be given this request: its template rejects the messages, or a schema cannot be enforced."""


class SlowTemplateError(PromptError):
    """The template ran into its time limit, so another try would too."""


class TooLongError(PromptError):
    """A text has more tokens than the model can read."""


class StepError(InferenceError):
    """A step does not suit the stage that it was sent to, or its result is not a number."""


def not_a_number(what: str) -> StepError:
    return StepError(
        f"{what} is not a number. Either a value outgrew float16, in which a GPU computes for :f16, for older cards "
        "and for MLX files that are stored in it; or the weights are damaged. Ask for the model with :bf16 or :f32, or "
        "start that node with --backend cpu."
    )


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )
