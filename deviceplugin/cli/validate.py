"""`validate`: checks a configuration or the chart's values, without a look at any host."""

import click

from deviceplugin.cli import options, output
from deviceplugin.config import chart, document, retention, schema, wrappers
from deviceplugin.config.errors import ConfigError
from deviceplugin.core.selection import overlaps


@click.command()
@click.argument("file", required=False, type=click.Path(allow_dash=True))
@options.option(
    "--config", type=click.Path(allow_dash=True), help="Check a file that is not for the chart."
)
def validate(file: str | None, config: str | None) -> None:
    """Check the chart's values, or a configuration. It needs no host.

    FILE may be a Flux HelmRelease or an Argo CD Application. With no FILE it reads standard
    input. It exits with 2 if there is a mistake.

    \b
    Example:
      vfio-device-plugin validate values.yaml
    """
    path = file or config or "-"
    data = document.read(path)
    loaded = schema.parse(data, path)
    unwrapped = wrappers.unwrap(data, path)

    is_from_config_option = bool(config) and not file
    # `is_rendered` means that the file is the chart's ConfigMap, and not the values that made it.
    is_chart_values = not is_from_config_option and not unwrapped.is_rendered
    if is_chart_values and (problems := chart.problems(unwrapped)):
        raise ConfigError(*problems, "for a file that is not for the chart, give it as --config")
    warnings = *overlaps.find(loaded.resources), *retention.warnings(loaded.resources)
    for problem, remedy in warnings:
        output.paragraph(f"{problem}; {remedy}", "Warning: ", err=True)
    if unwrapped.is_partial:
        output.note("it takes further values from elsewhere, which were not checked.")

    names = ", ".join(dict.fromkeys(resource.name for resource in loaded.resources))
    served = "every VFIO-bound device" if loaded.serve_all else names
    output.paragraph(f"{path} is in order. It serves {served or 'nothing'}.")
