"""`ppomux.envs` under the name that release 0.1 gave it."""

from ppomux.envs import *  # noqa: F403 (for editors)
from ppomux.released import hand_over

hand_over(__name__)
