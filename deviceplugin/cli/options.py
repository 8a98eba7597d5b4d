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
from deviceplugin.cli.output import note, set_variant
from deviceplugin.core import names
from deviceplugin.core.reasons import Refused
from deviceplugin.core.selection.resources import Guard
from deviceplugin.host import machine
from deviceplugin.host.io.paths import Paths
from deviceplugin.look.settings import Settings
from deviceplugin.store import directory
from deviceplugin.store.documents import LastConfig

if TYPE_CHECKING:
    from deviceplugin.core.state.hostfacts import HostFacts

_F = TypeVar("_F", bound=Callable[..., Any])
_DEFAULT_PATHS = Paths()
_MAX_RESCAN_SECONDS = 86400
_GUARDS = {guard.value: guard for guard in Guard}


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


def host(
    *, snapshots: bool, like_serve: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The options that say what to look at. The command gets them first, as one `Settings`.

    `snapshots` lets `--host-root` name a snapshot's file as well as a directory. With `like_serve`,
    an option that is not given is as `serve` has it.
    """
    as_for_serve = "that of `serve`, else " if like_serve else ""
    or_snapshot = ", or a snapshot" if snapshots else ""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @option(
            "--config",
            type=click.Path(allow_dash=True),
            metavar="FILE",
            help="The configuration, or a Helm values file. "
            f" [default: {as_for_serve}offer every VFIO-bound device]",
        )
        @option(
            "--host-root",
            type=click.Path(exists=True, file_okay=snapshots),
            default=_DEFAULT_PATHS.host_root,
            help=f"Where the host's sys/, dev/ and var/run/ are{or_snapshot}.",
        )
        @option(
            "--fabric-root",
            type=click.Path(file_okay=False),
            help="Where the paths of a resource's `fabric` begin.  [default: --host-root]",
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
        @option(
            "--node-name",
            metavar="NAME",
            help=f"[default: $NODE_NAME, else {as_for_serve}the host name]",
        )
        @option(
            "--node-label",
            multiple=True,
            callback=_parse_labels,
            metavar="KEY=VALUE",
            help="Stands in for the labels that `serve --cluster` keeps. Give it once for each.",
        )
        @option(
            "--handoff-guard",
            type=click.Choice(_GUARDS, case_sensitive=False),
            help="Whom a new pod waits for, where its resource does not say: any earlier "
            "holder of its device (true), only pods, or nobody. "
            f" [default: {as_for_serve}true]",
        )
        @functools.wraps(command)
        def with_settings(
            config: str | None,
            host_root: str,
            fabric_root: str | None,
            kubelet_dir: str,
            state_dir: str,
            node_name: str | None,
            node_label: dict[str, str] | None,
            handoff_guard: str | None,
            **own_options: Any,
        ) -> None:
            host = machine.at(os.path.abspath(host_root), os.path.abspath(kubelet_dir))
            store = directory.Store(os.path.abspath(state_dir), host)
            # A snapshot is of another host than the one that this state directory is on.
            is_this_host = os.path.isdir(host_root)
            served = LastConfig()
            if like_serve and is_this_host:
                served = _what_serve_runs_with(store, is_needed=config is None)
            name = node_name or os.environ.get("NODE_NAME") or served.node_name
            follows_serve = config is None and bool(served.path)
            settings = Settings(
                machine=host,
                store=store,
                config_file=served.path if follows_serve else config,
                follows_serve=follows_serve,
                node_name=(name or os.uname().nodename).strip().lower(),
                guard=_GUARDS.get(handoff_guard or served.handoff_guard, Guard.FULL),
                node_labels=node_label or served.node_labels,
                user=_user(),
                fabric_root=os.path.abspath(fabric_root or host_root),
            )
            command(settings, **own_options)

        return with_settings

    return decorate


def _what_serve_runs_with(store: directory.Store, *, is_needed: bool) -> LastConfig:
    """The configuration and options that `serve` has stored. They are empty if it never ran."""
    try:
        return store.load(LastConfig)
    except Refused as refusal:
        if is_needed:
            problem = refusal.reasons[0].problem
            note(f"going by no configuration, since {problem}. Give one with --config.")
        return LastConfig()


def look(settings: Settings) -> "HostFacts":
    """Reads the node as `read_host` does, and says so if the configuration's file is broken."""
    facts = read_host(settings)
    if facts.broken_config:
        note(f"`serve` is {facts.broken_config}.")
    return facts


def read_host(settings: Settings, *, as_served: bool = True) -> "HostFacts":
    """Reads the node, or the snapshot that `--host-root` names.

    A snapshot stays unpacked until the command ends, since some facts are read only on demand.
    `as_served` lets a broken configuration give way to the last good one, as it does in `serve`.
    """
    from deviceplugin.snapshot import source

    note_configuration(settings)
    facts = source.host_or_snapshot(settings, as_served=as_served)
    return click.get_current_context().with_resource(facts)


def note_configuration(settings: Settings) -> None:
    """Says which configuration the command goes by, if that is not one that the user gave."""
    if settings.follows_serve:
        runs = "runs" if settings.is_serving() else "last ran"
        note(f"going by the configuration that `serve` {runs} with, {settings.config_file}.")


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
