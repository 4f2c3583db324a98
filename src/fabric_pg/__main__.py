"""The entry point of `python -m fabric_pg`."""

import sys

from fabric_pg._cli import main

sys.exit(main())
