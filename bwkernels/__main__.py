"""`python -m bwkernels`."""

import sys

from bwkernels.cli import main

if __name__ == "__main__":
    sys.exit(main())
