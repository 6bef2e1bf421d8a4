"""The robot tasks that come with ppomux, one file each."""
