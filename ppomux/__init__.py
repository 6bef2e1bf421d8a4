"""PPO over many simulator connections. docs/api.md describes these names. Importing them does not load torch."""

from ppomux.envs import *  # noqa: F403
