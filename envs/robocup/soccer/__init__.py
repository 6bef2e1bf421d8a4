"""T1Soccer-v0: football, played with the shipped skills."""
