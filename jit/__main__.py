"""`python -m bytewarp`."""

import sys

from bytewarp.cli import main

if __name__ == "__main__":
    sys.exit(main())
