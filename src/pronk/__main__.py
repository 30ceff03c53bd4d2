import sys

from pronk.cli import main

sys.exit(main())
