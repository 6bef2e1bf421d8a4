"""A table with an ordinary Gymnasium env at each seat. No I/O."""

import copy
import logging
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.envs import seats, values
from ppomux.envs.batches import difference, take
from ppomux.envs.driver import PLAIN_START, Start
from ppomux.envs.masks import Masks
from ppomux.envs.remote.maker import seed_globals
from ppomux.envs.remote.table import Answer, Outcome, Table, picture_message
from ppomux.net.errors import PpomuxError


class Separate(Table):
    def __init__(self, envs: Sequence[gym.Env], name: str, repeat: int = 1) -> None:
        """Each action is applied `repeat` times, or until its episode ends."""
        first = envs[0]
        super().__init__(len(envs), first.observation_space, first.action_space)
        for env in envs:
            for key in ("observation_space", "action_space"):
                if words := difference(getattr(env, key), getattr(first, key)):
                    raise PpomuxError(f"one env has another {key.replace('_', ' ')}: {words[0]}, and not {words[1]}")
        self._envs, self._name, self.repeat = envs, name, repeat
        self._masks = Masks(first.action_space)
        self._masked = first.has_wrapper_attr("action_masks")
        fps = first.metadata.get("render_fps")
        self.hello |= {
            "env_id": name,
            "render_fps": fps and float(fps),
            "objectives": first.metadata.get("objectives"),
            "max_episode_steps": first.spec and first.spec.max_episode_steps,
            "calls": True,
            "draws": "rgb_array" in first.metadata.get("render_modes", ()),
            "progress": first.has_wrapper_attr("training_progress"),
            "running_statistics": list(_keepers_of_statistics(first)),
            "scores": first.has_wrapper_attr("episode_returns"),  # it is inside a RecordEpisodeStatistics
        }

    def reset(self, those: Sequence[int], starts: Sequence[Start], answer: Answer) -> None:
        for seat, start in zip(those, starts, strict=True):
            answer.keep_up()
            answer.add(seat, self.reset_one(seat, start))

    def step(self, where: seats.Rows, actions: np.ndarray, restart: np.ndarray, answer: Answer) -> None:
        batch = self.actions.unpack(actions)
        each = batch if isinstance(batch, np.ndarray) else (take(batch, row) for row in range(len(actions)))
        for seat, action, restarts in zip(seats.listed(where, self.size), each, restart.tolist(), strict=True):
            answer.keep_up()
            answer.add(seat, self.reset_one(seat, PLAIN_START) if restarts else self.step_one(seat, action))

    def reset_one(self, seat: int, start: Start) -> Outcome:
        env, (seed, options) = self._envs[seat], start
        if seed is not None:
            seed_globals(seed)
        observation, info = env.reset(seed=seed, options=options)
        return self._outcome(env, observation, 0.0, False, False, info)

    def step_one(self, seat: int, action: Any) -> Outcome:
        env, total = self._envs[seat], 0.0
        for left in range(self.repeat - 1, -1, -1):  # an env may change its action in place, or keep it
            observation, reward, terminated, truncated, info = env.step(copy.deepcopy(action) if left else action)
            total += float(reward) if isinstance(reward, float) else one_number(reward)
            if terminated or truncated:
                break
        return self._outcome(env, observation, total, terminated, truncated, info)

    def _outcome(
        self, env: gym.Env, seen: Any, reward: float, terminated: bool, truncated: bool, info: dict
    ) -> Outcome:
        if (self._masks.size or "action_mask" in info) and (mask := self._mask(env, seen, info)) is not None:
            info = info | {"action_mask": self._masks.flat_or_objection(mask, ended=terminated or truncated)}
        if "episode" in info and isinstance(whole := info["episode"], dict) and "r" in whole:
            info = info | {"metric_score": whole["r"]}  # from a wrapper that sees the whole game
        return self.observations.pack(seen), reward, terminated, truncated, info

    def _mask(self, env: gym.Env, observation: Any, info: dict) -> Any:
        if "action_mask" in info:
            return info["action_mask"]
        if self._masked:
            found = env.get_wrapper_attr("action_masks")
            return found() if callable(found) else found
        return observation.get("action_mask") if isinstance(observation, dict) else None

    def set_progress(self, share: float) -> None:
        for env in self._envs:
            env.set_wrapper_attr("training_progress", share)

    def picture(self, seat: int) -> bytes:
        return picture_message(self._envs[seat], self._name, self._envs[seat].render)

    def call(self, seat: int, request: Any) -> bytes:
        """A call that fails is the caller's error, and leaves the env running."""
        env = self._envs[seat]
        try:
            match request:
                case {"set": str(name), "value": value}:
                    env.set_wrapper_attr(name, value)
                    result = None
                case {"call": str(name), "args": args, "kwargs": kwargs} if env.has_wrapper_attr(name):
                    found = env.get_wrapper_attr(name)
                    result = found(*args, **kwargs) if callable(found) else found
                case {"get": str(name)} if env.has_wrapper_attr(name):
                    found = env.get_wrapper_attr(name)
                    result = {"method": True} if callable(found) else {"value": found}
                case {"call": str(name)} | {"get": str(name)}:
                    return values.encode({"missing": f"{self._name} has no attribute {name!r}"}, name)
                case _:
                    raise PpomuxError("the request is neither a call nor a setting")
            return values.encode({"result": result}, name)
        except Exception as error:
            text = str(error) if isinstance(error, PpomuxError) else traceback.format_exc().rstrip()
            return values.encode({"error": text}, "")

    def close(self) -> None:
        close_all(self._envs)


def close_all(envs: Sequence[Any]) -> None:
    for env in envs:
        try:
            env.close()
        except Exception:  # one env's failure to close must not cost the others
            logging.getLogger("ppomux").exception("an env failed to close")


def _keepers_of_statistics(env: gym.Env) -> Iterator[str]:
    """The wrappers that scale by a running mean and variance, as NormalizeObservation does."""
    while isinstance(env, gym.Wrapper):
        running = [part for part in vars(env).values() if all(hasattr(part, name) for name in ("mean", "var", "count"))]
        if running and getattr(env, "update_running_mean", True):
            yield type(env).__name__
        env = env.env


def one_number(reward: Any) -> float:
    if np.size(reward) != 1 or reward is None:
        raise PpomuxError(f"the reward must be one number, got {reward!r:.80}")
    return float(np.asarray(reward).item())
