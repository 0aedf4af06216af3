"""``python -m pyrocrl``, which is also how ``torchrun -m pyrocrl`` starts it."""

import sys

from pyrocrl.cli import main

if __name__ == "__main__":
    sys.exit(main())
