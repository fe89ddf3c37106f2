#!/usr/bin/env python3
"""The same as `tcgen generate`."""

import sys

from tcgen_ops.cli import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
