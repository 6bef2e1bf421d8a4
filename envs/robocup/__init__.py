"""RoboCup 3D: the wire protocol of `rcssservermj`, the T1 robot, its tasks, and two servers."""
