"""The envs that come with ppomux. Importing this registers their ids."""

import gymnasium as gym

from ppomux.envs.registry import TABLES, TableSpec, register_task, set_defaults
from ppomux.envs.robocup.tasks.base_walk import BaseWalk
from ppomux.envs.robocup.tasks.contact_walk import ContactWalk
from ppomux.envs.robocup.tasks.get_up import GetUp
from ppomux.envs.robocup.tasks.kick import Kick
from ppomux.envs.robocup.tasks.match_walk import MatchWalk
from ppomux.envs.robocup.tasks.passing import Pass
from ppomux.envs.robocup.tasks.route import Route
from ppomux.envs.robocup.tasks.stand import Stand
from ppomux.envs.robocup.tasks.walk import Walk

_before = set(gym.registry)

register_task("T1Stand-v0", Stand)
register_task("T1Walk-v0", Walk)
register_task("T1Walk-v1", MatchWalk)
register_task("T1Walk-v2", ContactWalk)
register_task("T1GetUp-v0", GetUp)
register_task("T1Kick-v0", Kick)
register_task("T1Pass-v0", Pass)
register_task("T1Route-v0", Route)
register_task("T1BaseWalk-v0", BaseWalk)
# This is set by id and not in the class, because a subclass may need what the draft leaves out.
for name in ("T1Walk-v0", "T1Walk-v1", "T1Walk-v2", "T1Kick-v0", "T1Pass-v0"):
    set_defaults(name, physics="draft")

SOCCER = "T1Soccer-v0"
TABLES[SOCCER] = TableSpec(SOCCER, "ppomux.envs.robocup.soccer.table:Soccer")
set_defaults(
    SOCCER,
    physics="draft",
    total_timesteps=50_000_000,
    num_envs=768,
    num_steps=64,
    num_minibatches=12,
    update_epochs=2,
    hidden=(128, 128),
    optimizer="soap",
    learning_rate=3e-3,
    desired_kl=0.06,
    gamma=0.99,
    gae_lambda=0.88,
    ent_coef=0.001,
    final_ent_scale=0.0,
    noise_fade=0.5,
    eval_interval=25_000_000,
    eval_episodes=4,
)

gym.register("Arena-v0", "ppomux.envs.games.arena:Arena")
set_defaults(
    "Arena-v0",
    total_timesteps=200_000,
    eval_interval=100_000,
    eval_episodes=40,
    num_envs=32,
    num_steps=64,
    ent_coef=0.003,
    norm_obs=True,
    learning_rate=2e-3,
    gamma=0.97,
    gae_lambda=0.9,
    hidden=(128, 128),
)

gym.register("Unity-v0", "ppomux.envs.factory:make_unity", vector_entry_point="ppomux.envs.factory:make_unity")
set_defaults("Unity-v0", eval_interval=0)  # an evaluation needs a second game, and there is only one editor

gym.register("OpenSimRun-v0", "ppomux.envs.games.opensim_run:OpenSimRun", max_episode_steps=1000)
set_defaults(
    "OpenSimRun-v0",
    num_envs=8,
    envs_per_server=1,
    action_repeat=5,
    num_steps=32,
    num_minibatches=4,
    update_epochs=10,
    learning_rate=1e-3,
    gamma=0.98,
    init_log_std=-0.7,
    total_timesteps=200_000,
    eval_interval=10_000,
    eval_episodes=4,
)

gym.register("OpenSimRun-v1", "ppomux.envs.games.opensim_course:OpenSimCourse", max_episode_steps=1000)
set_defaults(
    "OpenSimRun-v1",
    wrappers=("ppomux.envs.games.opensim_stride:Stride",),
    num_envs=8,
    num_steps=32,
    num_minibatches=4,
    learning_rate=2e-3,
    gamma=0.97,
    gae_lambda=0.9,
    init_log_std=-1.3,
    hidden=(64, 64),
    total_timesteps=80_000,
    eval_interval=20_000,
    eval_episodes=2,
)

BUILT_IN = frozenset(gym.registry.keys() - _before)
