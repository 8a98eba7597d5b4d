"""The entry point."""

import gc


def main() -> None:
    # Imports and a first scan make many objects and no garbage. `serve` turns it back on.
    gc.disable()
    from deviceplugin import cli

    cli.main()


if __name__ == "__main__":
    main()
