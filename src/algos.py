"""`ppomux.algos` under the name that release 0.1 gave it."""

from ppomux.released import hand_over

hand_over(__name__)
