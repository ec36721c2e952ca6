"""`python -m pyobserver`."""

import sys

from pyobserver.cli import main

if __name__ == "__main__":
    sys.exit(main())
