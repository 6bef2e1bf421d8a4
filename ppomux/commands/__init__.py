"""The `ppomux` command."""
