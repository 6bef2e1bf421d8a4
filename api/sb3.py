"""Lets Stable-Baselines3 train on a `SocketVectorEnv`, and so on the fast server."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from ppomux.envs import PpomuxError, SocketVectorEnv
from ppomux.envs.batches import row_of_info, take


class SB3VecEnv(VecEnv):
    """`PPO("MlpPolicy", VecMonitor(SB3VecEnv(ppomux.make("T1Stand-v0", 20))))`

    Stable-Baselines3 expects an ending step to return the next episode's first observation, so this resets at once.
    It knows no invalid steps: one that a fault cut short reaches it as a time limit, with `info["fault"]`.
    """

    def __init__(self, envs: SocketVectorEnv) -> None:
        self.envs = envs
        self._known = {"render_mode": envs.render_mode, "metadata": envs.metadata}  # also for robot tasks
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        self.envs.settle()  # a step may be under way
        self.envs.start(dict(enumerate(zip(self._seeds, self._options, strict=True))))
        observations, *_, info = self.envs.recv_all()
        self.reset_infos = [row_of_info(info, env) for env in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self.envs.send(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.envs.recv_all()
        ended = terminated | truncated
        infos = [row_of_info(info, env) for env in range(self.num_envs)]
        for env, its_info in enumerate(infos):
            its_info["TimeLimit.truncated"] = bool(truncated[env] and not terminated[env])
        if ended.any():
            last, (observations, reset_info) = observations, self.envs.reset(options={"reset_mask": ended})
            for env in ended.nonzero()[0].tolist():
                infos[env]["terminal_observation"] = take(last, env)
                self.reset_infos[env] = row_of_info(reset_info, env)
        return observations, rewards.astype(np.float32), ended, infos

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name in self._known:
            return [self._known[attr_name] for _ in self._get_indices(indices)]
        try:
            return list(self.envs.look_up(list(self._get_indices(indices)), attr_name))
        except PpomuxError as error:  # `has_attr` expects this kind
            raise AttributeError(str(error)) from None

    def has_attr(self, attr_name: str) -> bool:
        return attr_name in ("reset", "step", "render", "close") or super().has_attr(attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        ids = list(self._get_indices(indices))
        self.envs.set_attr(attr_name, [value] * len(ids), ids)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return list(self.envs.call_some(list(self._get_indices(indices)), method_name, *args, **kwargs))

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def get_images(self) -> Any:
        return self.envs.render()

    def close(self) -> None:
        self.envs.close()
