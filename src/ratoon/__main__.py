"""``python -m ratoon``."""

from ratoon.cli.app import main

main()
