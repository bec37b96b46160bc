import sys

from embpack.cli import main

sys.exit(main())
