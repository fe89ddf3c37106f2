import sys

from tcgen_ops.cli import main

sys.exit(main())
