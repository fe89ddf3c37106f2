#!/usr/bin/env python3
"""The same as `tcgen quantize`."""

import sys

from tcgen_ops.cli import main

if __name__ == "__main__":
    sys.exit(main(["quantize", *sys.argv[1:]]))
