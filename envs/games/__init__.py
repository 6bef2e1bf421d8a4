"""The Gymnasium envs that come with ppomux: a small game, and the OpenSim runner."""
