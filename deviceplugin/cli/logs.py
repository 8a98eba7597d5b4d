"""The log of the commands that keep running."""

import json
import logging
import time

from deviceplugin.core.names import printable


def start(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(as_json=log_format == "json"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("deviceplugin").setLevel(logging.INFO)


class _OneLine(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        stamp, message = f"{moment}.{int(record.msecs):03}Z", super().format(record)
        if not self._as_json:
            return f"{stamp} {record.levelname} {printable(message)}"
        about = {key: vars(record)[key] for key in ("resource", "device") if key in vars(record)}
        return json.dumps(
            {"time": stamp, "level": record.levelname.lower(), "message": message, **about}
        )
