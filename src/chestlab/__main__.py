"""Runs the command line as `python -m chestlab`."""

import sys

from chestlab.experiments.cli import main

if __name__ == "__main__":
    sys.exit(main())
