"""`ConfigError`. It has its own module, so that a caller can catch it without importing YAML."""


class ConfigError(Exception):
    """A file cannot be read, or has mistakes. The message has one line for each problem."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
