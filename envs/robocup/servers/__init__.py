"""The two servers for robots. They import MuJoCo, which a trainer does not need."""
