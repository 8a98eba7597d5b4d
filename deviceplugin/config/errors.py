"""Apart from the readers, so that it can be caught without loading YAML."""


class ConfigError(Exception):
    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
