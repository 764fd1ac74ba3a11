"""`python -m quantmill` is the `quantmill` command."""

import sys

from quantmill.flows.cli import main

if __name__ == "__main__":
    sys.exit(main())
