"""The entry point of the `vfio-device-plugin` program. The commands are in `cli/`."""

import gc


def main() -> None:
    # Imports and a first scan make many objects and no garbage, so the collector would only slow
    # them down. Each command that keeps running has to turn it back on.
    gc.disable()
    from deviceplugin import cli

    cli.main()


if __name__ == "__main__":
    main()
