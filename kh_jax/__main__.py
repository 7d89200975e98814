import sys

from kh_jax.cli.main import main

if __name__ == "__main__":  # A sweep's workers import this file again.
    sys.exit(main())
