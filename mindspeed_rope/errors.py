"""The error for bad input, shared by every layer."""


class ParametersInvalid(ValueError):
    """An argument, flag or file is unusable. The message names it, what came and what is needed."""
