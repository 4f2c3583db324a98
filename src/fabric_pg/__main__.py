import sys

from fabric_pg._cli import main

sys.exit(main())
