"""Bytes and processes: framing, the select loop and server supervision. Nothing here knows about RL."""
