"""`python -m fakehccl` is the `fakehccl` command."""

import sys

from fakehccl.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
