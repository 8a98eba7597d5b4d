"""`validate`."""

import click

from deviceplugin.cli import options, output
from deviceplugin.config import schema


@click.command()
@click.argument("file", required=False, type=click.Path(allow_dash=True))
@options.option("--config", type=click.Path(allow_dash=True), help="The same as the argument.")
def validate(file: str | None, config: str | None) -> None:
    """Check a configuration, or the chart's values. It needs no host.

    With no FILE it reads standard input. It exits with 2 if there is a mistake.

    \b
    Example:
      vfio-device-plugin validate values.yaml
    """
    loaded = schema.load(path := file or config or "-")
    what = (
        "every VFIO-bound device"
        if loaded.serve_all
        else ", ".join(dict.fromkeys(r.name for r in loaded.resources))
    )
    output.paragraph(f"{path} is in order. It serves {what or 'nothing'}.")
