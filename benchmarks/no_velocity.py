"""CartPole and Pendulum without their velocities, which a policy can only get by remembering."""

import gymnasium as gym
import numpy as np


def blinded(env_id: str, kept: list[int], **kwargs: object) -> gym.Env:
    env = gym.make(env_id, **kwargs).unwrapped  # type: ignore[arg-type]
    assert isinstance(env.observation_space, gym.spaces.Box)
    space = gym.spaces.Box(env.observation_space.low[kept], env.observation_space.high[kept], dtype=np.float32)
    return gym.wrappers.TransformObservation(env, lambda observation: observation[kept], space)


for name, kept in (("CartPole", [0, 2]), ("Pendulum", [0, 1])):
    limit, kwargs = gym.spec(f"{name}-v1").max_episode_steps, {"env_id": f"{name}-v1", "kept": kept}
    gym.register(f"{name}NoVelocity-v1", "benchmarks.no_velocity:blinded", max_episode_steps=limit, kwargs=kwargs)
