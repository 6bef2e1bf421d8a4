"""T1Walk-v2's meetings for a T1Walk-v1 policy, without noise. They are the baseline of v2's last trial.

ppomux eval runs/pretrained/t1_walk_v1.pt --env-id benchmarks.meeting:Meeting --server official --episodes 300
"""

from ppomux import Trials
from ppomux.envs.robocup.tasks.contact_walk import MEETING, ContactWalk
from ppomux.envs.robocup.tasks.match_walk import MatchWalkController


class Meeting(ContactWalk):
    controller_class, noise = MatchWalkController, None  # type: ignore[assignment]
    eval_trials = Trials("meeting", [MEETING._replace(options=None)], options={"meeting": True})
