"""`python -m ppomux` is the `ppomux` command."""

from ppomux.commands.cli import main

main()
