"""A trained agent as a file that runs without ppomux. docs/deploying.md has the formats."""
