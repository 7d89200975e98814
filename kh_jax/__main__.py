import sys

from kh_jax.cli.main import main

if __name__ == "__main__":  # A sweep's worker processes import this file again, and must not run `main`.
    sys.exit(main())
