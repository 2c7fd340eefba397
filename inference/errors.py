"""Every message gives the cause and the remedy."""


class InferenceError(Exception):
    pass


class ModelError(InferenceError):
    """The model's files are inconsistent, or describe arithmetic that is not implemented."""


class PromptError(InferenceError):
    """The model's template cannot make a prompt of these messages."""


class StepError(InferenceError):
    """A step does not suit the stage that it was sent to, or its result is not a number."""
