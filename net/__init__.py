"""Bytes and processes: framing, the select loop and server supervision. Nothing here knows about RL."""

if __name__ == "net":  # in a checkout, the name of release 0.1 finds this folder itself
    from ppomux.released import hand_over

    hand_over(__name__)
