"""The options that several commands share, and the helpers with which commands declare theirs.

Declare an option with `option`, which lets a variable set it too, or with `consent` if the user
agrees to something by it. `host` adds all the options that say which node to look at.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from deviceplugin.cli import completion
from deviceplugin.cli.output import set_variant
from deviceplugin.core import names
from deviceplugin.core.selection.resources import Guard
from deviceplugin.host import machine
from deviceplugin.host.io.paths import Paths
from deviceplugin.look.settings import Settings
from deviceplugin.store import directory

if TYPE_CHECKING:
    from deviceplugin.core.state.hostfacts import HostFacts

_F = TypeVar("_F", bound=Callable[..., Any])
_DEFAULT_PATHS = Paths()
_MAX_RESCAN_SECONDS = 86400


def option(*spellings: str, **settings: Any) -> Callable[[_F], _F]:
    """A click option that a variable can set too: VFIO_DP_STATE_DIR for `--state-dir`.

    click's own `auto_envvar_prefix` would put the command's name into each variable.
    """
    long_name = next(spelling for spelling in spellings if spelling.startswith("--"))
    variable = "VFIO_DP_" + long_name.removeprefix("--").replace("-", "_").upper()
    return click.option(*spellings, envvar=variable, show_default=True, **settings)


def consent(*spellings: str, help: str) -> Callable[[_F], _F]:
    """A flag by which the user agrees to something, such as `--yes` or `--force`.

    No variable sets it: one that stayed exported would consent for every later command.
    """
    return click.option(*spellings, is_flag=True, help=help)


def stacked(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """One decorator that does what these would, written one above the other in this order."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


_FORMATS = "table", "wide", "json", "yaml"
_VARIANTS = {"wide": "table", "yaml": "json"}
"""The formats that are another form of a table or of JSON, each with the one that it varies."""


class _OutputOption(click.Option):
    """`--output`, whose variable is shared by commands that have different formats."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """The variable's value, unless that is a format of other commands only."""
        value = super().resolve_envvar_value(ctx)
        assert isinstance(self.type, click.Choice)
        of_others = set(_FORMATS).difference(self.type.choices)
        return None if value and value.lower() in of_others else value


def output(*formats: str) -> Callable[[_F], _F]:
    """The option `--output`, which arrives as `output_format`. The first format is the default.

    With no `formats`, the command gets "table" or "json". The user may also ask for one of the
    `_VARIANTS`, which `output.table` and `output.as_json` see to.
    """
    return option(
        "-o",
        "--output",
        "output_format",
        cls=_OutputOption,
        type=click.Choice(formats or _FORMATS, case_sensitive=False),
        default=formats[0] if formats else "table",
        callback=None if formats else _base_format,
        help="How to print the result.",
    )


def _base_format(context: click.Context, parameter: object, chosen: str) -> str:
    set_variant(context, chosen)
    return _VARIANTS.get(chosen, chosen)


def _check_interval(context: object, parameter: object, seconds: float) -> float:
    if not 0 < seconds <= _MAX_RESCAN_SECONDS:  # also refuses NaN, which a range type lets through
        raise click.BadParameter(
            f"{seconds}: expected more than 0, and at most {_MAX_RESCAN_SECONDS}"
        )
    return seconds


rescan_interval: Callable[[Any], Any] = option(
    "--rescan-interval",
    default=30.0,
    callback=_check_interval,
    metavar="SECONDS",
    help="How often to read the whole host, in case an event was missed.",
)
log_format: Callable[[Any], Any] = option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    help="The form of the log, which has one line for each change.",
)


def _parse_labels(
    context: object, parameter: object, texts: Sequence[str]
) -> dict[str, str] | None:
    """The labels from each `--node-label KEY=VALUE`, or None if the option was not given."""
    labels = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key.strip() and equals):
            raise click.BadParameter(f"{text!r}: expected KEY=VALUE")
        labels[key.strip()] = value.strip()
    return labels or None


def host(*, snapshots: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The options that say what to look at. The command gets them first, as one `Settings`.

    `snapshots` lets `--host-root` name a snapshot's file as well as a directory.
    """
    or_snapshot = ", or a snapshot" if snapshots else ""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @option(
            "--config",
            type=click.Path(allow_dash=True),
            metavar="FILE",
            help="The configuration, or a Helm values file. Without one, every VFIO-bound "
            "device is offered.",
        )
        @option(
            "--host-root",
            type=click.Path(exists=True, file_okay=snapshots),
            default=_DEFAULT_PATHS.host_root,
            help=f"Where the host's sys/, dev/ and var/run/ are{or_snapshot}.",
        )
        @option(
            "--kubelet-dir",
            type=click.Path(file_okay=False, readable=False),
            default=_DEFAULT_PATHS.kubelet_dir,
            help="Kubelet's root directory, with device-plugins/ and pod-resources/.",
        )
        @option(
            "--state-dir",
            type=click.Path(file_okay=False, readable=False),
            default=directory.DEFAULT,
            help="Where owners, faults and quarantines are kept.",
        )
        @option("--node-name", metavar="NAME", help="[default: $NODE_NAME, else the host name]")
        @option(
            "--node-label",
            multiple=True,
            callback=_parse_labels,
            metavar="KEY=VALUE",
            help="Stands in for the labels that `serve --cluster` keeps. Give it once for each.",
        )
        @option(
            "--handoff-guard",
            type=click.Choice([guard.value for guard in Guard], case_sensitive=False),
            default=Guard.FULL.value,
            help="Whom a new pod waits for, where its resource does not say: any earlier "
            "holder of its device (true), only pods, or nobody.",
        )
        @functools.wraps(command)
        def with_settings(
            config: str | None,
            host_root: str,
            kubelet_dir: str,
            state_dir: str,
            node_name: str | None,
            node_label: dict[str, str] | None,
            handoff_guard: str,
            **own_options: Any,
        ) -> None:
            host = machine.at(os.path.abspath(host_root), os.path.abspath(kubelet_dir))
            name = node_name or os.environ.get("NODE_NAME") or os.uname().nodename
            settings = Settings(
                machine=host,
                store=directory.Store(os.path.abspath(state_dir), host),
                config_file=config,
                node_name=name.strip().lower(),
                guard=Guard(handoff_guard),
                node_labels=node_label,
                user=_user(),
            )
            command(settings, **own_options)

        return with_settings

    return decorate


def look(settings: Settings, *, as_served: bool = False) -> "HostFacts":
    """Reads the node, or the snapshot that `--host-root` names.

    A snapshot stays unpacked until the command ends, since some facts are read only on demand.
    `as_served` lets a broken configuration give way to the last good one, as it does in `serve`.
    """
    from deviceplugin.snapshot import source

    facts = source.host_or_snapshot(settings, as_served=as_served)
    return click.get_current_context().with_resource(facts)


def _user() -> str:
    """Who runs the command, as the history is to name them."""
    name = os.environ.get("SUDO_USER") or os.environ.get("USER") or f"uid {os.getuid()}"
    return f"{names.printable(name)} on the node"


def device_id(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    """A callback that spells an argument's address, or its several, as sysfs does.

    An address that is given twice counts once.
    """
    if isinstance(value, str):
        return _parse_device_id(value)
    return tuple(dict.fromkeys(_parse_device_id(text) for text in value))


def _parse_device_id(text: str) -> str:
    try:
        return names.parse_device_id(text)
    except ValueError as error:
        raise click.BadParameter(f"{text!r}: {error}") from error


complete_address = completion.device_ids
"""The `shell_complete` of an argument that names a device."""
