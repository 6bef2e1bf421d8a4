"""Learning: one file per algorithm, and their plumbing."""

if __name__ == "algos":  # in a checkout, the name of release 0.1 finds this folder itself
    from ppomux.released import hand_over

    hand_over(__name__)
