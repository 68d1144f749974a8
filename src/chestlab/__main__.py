"""Runs the command line as a process of its own: `chestlab`, or `python -m chestlab`."""

import atexit
import gc
import sys

from chestlab.experiments import cli


def main() -> int:
    """Run the command in `sys.argv`, and return its exit code."""
    # Importing torch and timm makes over half a million objects that live to the end. Searching them for garbage,
    # during the imports and again at exit, would take over a second.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
