"""The command line: parsing and printing only. torch loads when a command runs, not before."""

from embpack.cli.app import main

__all__ = ["main"]
