"""Every message gives the cause and the remedy."""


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
