"""Options that several commands share."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from deviceplugin.core import names
from deviceplugin.core.selection.resources import Guard
from deviceplugin.host import machine
from deviceplugin.host.io.files import entries
from deviceplugin.host.io.paths import PCI_DEVICES, Paths
from deviceplugin.look.settings import Settings
from deviceplugin.store import directory

if TYPE_CHECKING:
    from deviceplugin.core.state.hostfacts import HostFacts

_F = TypeVar("_F", bound=Callable[..., Any])
_DEFAULTS = Paths()


def option(*spellings: str, **settings: Any) -> Callable[[_F], _F]:
    """click's own prefix for variables would put the command's name into them."""
    name = next(spelling for spelling in spellings if spelling.startswith("--"))
    variable = "VFIO_DP_" + name[2:].replace("-", "_").upper()
    return click.option(*spellings, envvar=variable, show_default=True, **settings)


def consent(*spellings: str, help: str) -> Callable[[_F], _F]:
    """It has no variable: one that stayed exported would consent for every later command."""
    return click.option(*spellings, is_flag=True, help=help)


def output(*formats: str) -> Callable[[_F], _F]:
    formats = formats or ("table", "json")
    kind = click.Choice(formats, case_sensitive=False)
    return option(
        "-o",
        "--output",
        "output_format",
        type=kind,
        default=formats[0],
        help="How to print the result.",
    )


def _seconds(context: object, parameter: object, value: float) -> float:
    if not 0 < value <= 86400:  # also refuses NaN, which a range type lets through
        raise click.BadParameter(f"{value}: expected more than 0, and at most 86400")
    return value


rescan_interval: Callable[[Any], Any] = option(
    "--rescan-interval",
    default=30.0,
    callback=_seconds,
    metavar="SECONDS",
    help="How often to read the whole host, in case an event was missed.",
)
log_format: Callable[[Any], Any] = option(
    "--log-format",
    type=click.Choice(["text", "json"], case_sensitive=False),
    default="text",
    help="The form of the log, which has one line for each change.",
)


def _labels(context: object, parameter: object, texts: Sequence[str]) -> dict[str, str] | None:
    if bad := [text for text in texts if "=" not in text[1:]]:
        raise click.BadParameter(f"{bad[0]!r}: expected KEY=VALUE")
    return {k.strip(): v.strip() for k, _, v in (text.partition("=") for text in texts)} or None


def host(*, snapshots: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The options that say what to look at. The command gets them as its first argument."""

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
            default=_DEFAULTS.host_root,
            help="Where the host's sys/, dev/ and var/run/ are"
            + (", or a snapshot." if snapshots else "."),
        )
        @option(
            "--kubelet-dir",
            type=click.Path(file_okay=False, readable=False),
            default=_DEFAULTS.kubelet_dir,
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
            callback=_labels,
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
            **rest: Any,
        ) -> None:
            host = machine.at(os.path.abspath(host_root), os.path.abspath(kubelet_dir))
            store = directory.Store(os.path.abspath(state_dir), host)
            node = node_name or os.environ.get("NODE_NAME") or os.uname().nodename
            name, guard = node.strip().lower(), Guard(handoff_guard)
            settings = Settings(
                host, store, config, name, guard, node_labels=node_label, user=_user()
            )
            command(settings, **rest)

        return with_settings

    return decorate


def look(settings: Settings, *, as_served: bool = False) -> "HostFacts":
    from deviceplugin.snapshot import source

    facts = source.host_or_snapshot(settings, as_served=as_served)
    return click.get_current_context().with_resource(facts)


def _user() -> str:
    name = os.environ.get("SUDO_USER") or os.environ.get("USER") or f"uid {os.getuid()}"
    return f"{names.printable(name)} on the node"


def device_id(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    """A callback for arguments that take one address, or several."""
    texts = [value] if isinstance(value, str) else value
    parsed = []
    for text in texts:
        try:
            parsed.append(names.parse_device_id(text))
        except ValueError as error:
            raise click.BadParameter(f"{text!r}: {error}") from error
    return parsed[0] if isinstance(value, str) else tuple(dict.fromkeys(parsed))


def complete_address(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    paths = Paths(context.params.get("host_root") or "/")
    return sorted(name for name in entries(paths.host(PCI_DEVICES)) if name.startswith(typed))
