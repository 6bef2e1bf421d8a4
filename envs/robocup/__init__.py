"""RoboCup 3D: the wire protocol of `rcssservermj`, the T1 robot, and what tasks are made of."""
