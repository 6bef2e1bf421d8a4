"""One connection's Gymnasium env. It turns requests into answers, and does no I/O."""

import copy
import json
import traceback
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.envs import values
from ppomux.envs.driver import cannot_draw
from ppomux.envs.masks import Masks
from ppomux.envs.remote import wire
from ppomux.envs.remote.maker import seed_globals
from ppomux.envs.spaces_json import space_to_json
from ppomux.net.errors import PpomuxError, ProtocolError


class Session:
    def __init__(self, env: gym.Env, name: str, *, allow_calls: bool = False) -> None:
        self.env, self.name, self._allow_calls = env, name, allow_calls
        self._observations = wire.Layout(env.observation_space, "observation")
        self._actions = wire.Layout(env.action_space, "action")
        self._masks = Masks(env.action_space)
        self._mask_method = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None

    def hello(self, made_with: dict[str, list[str]] | None = None) -> bytes:
        fps = self.env.metadata.get("render_fps")
        hello = {
            "env_id": self.name,
            "observation_space": space_to_json(self.env.observation_space),
            "action_space": space_to_json(self.env.action_space),
            "render_fps": fps and float(fps),
            "objectives": self.env.metadata.get("objectives"),
            "max_episode_steps": self.env.spec and self.env.spec.max_episode_steps,
            "trunks": True,
            "calls": self._allow_calls,
            "progress": self.env.has_wrapper_attr("training_progress"),
            "served": made_with,
            "running_statistics": list(_keepers_of_statistics(self.env)),
            "scores": self.env.has_wrapper_attr("episode_returns"),  # it is inside a RecordEpisodeStatistics
        }
        return wire.GREETING + json.dumps(values.plain(hello, "the env's metadata")).encode()

    def answer(self, request: bytes) -> bytes:
        if request[:1] == wire.PROGRESS and len(request) > wire.PROGRESS_HEAD.size:
            self.env.set_wrapper_attr("training_progress", wire.PROGRESS_HEAD.unpack_from(request)[1])
            request = request[wire.PROGRESS_HEAD.size :]
        kind = request[:1]
        if kind == wire.STEP and len(request) >= wire.STEP_HEAD.size:
            _, repeat = wire.STEP_HEAD.unpack_from(request)
            return self._step(self._actions.unpack(request[wire.STEP_HEAD.size :]), repeat)
        if kind == wire.RESET and len(request) >= wire.RESET_HEAD.size:
            _, seeded, seed = wire.RESET_HEAD.unpack_from(request)
            options = wire.parse_json(text) if (text := request[wire.RESET_HEAD.size :]) else None
            if seeded:
                seed_globals(seed)
            observation, info = self.env.reset(seed=seed if seeded else None, options=options)
            return self._outcome(observation, 0.0, False, False, info)
        if request == wire.PICTURE:
            return self._picture()
        if kind == wire.CALL and self._allow_calls:
            return wire.CALL + self._call(values.decode(request[1:]))
        raise ProtocolError(f"sent an unknown request: {request[:20]!r}")

    def _step(self, action: Any, repeat: int) -> bytes:
        total = 0.0
        for left in reversed(range(max(1, repeat))):  # an env may change its action in place, or keep it
            observation, reward, terminated, truncated, info = self.env.step(copy.deepcopy(action) if left else action)
            total += float(reward) if np.isscalar(reward) else _one_number(reward)  # type: ignore[arg-type]
            if terminated or truncated:
                break
        return self._outcome(observation, total, terminated, truncated, info)

    def _outcome(self, observation: Any, reward: float, terminated: bool, truncated: bool, info: dict) -> bytes:
        if (mask := self._mask(observation, info)) is not None:
            try:
                mask = self._masks.flat(mask, ended=terminated or truncated)
            except PpomuxError as error:
                mask = str(error)  # for the trainer to refuse: other clients may have no use for the mask
            info = info | {"action_mask": mask}
        if isinstance(whole := info.get("episode"), dict) and "r" in whole:  # from a wrapper that sees the whole game
            info = info | {"metric_score": whole["r"]}
        head = wire.OUTCOME_HEAD.pack(wire.OUTCOME, terminated, truncated, reward)
        return head + self._observations.pack(observation) + wire.pack_info(info)

    def _mask(self, observation: Any, info: dict) -> Any:
        if "action_mask" in info:
            return info["action_mask"]
        if self._mask_method is not None:
            return self._mask_method() if callable(self._mask_method) else self._mask_method
        return observation.get("action_mask") if self._masks.size and isinstance(observation, dict) else None

    def _picture(self) -> bytes:
        if self.env.render_mode != "rgb_array" or "rgb_array" not in self.env.metadata.get("render_modes", ()):
            raise PpomuxError(f"{self.name} does not draw pictures here: that needs render_mode=rgb_array")
        try:
            picture = np.asarray(self.env.render())
        except Exception as error:
            if not hasattr(self.env.unwrapped, "mujoco_renderer"):
                raise
            raise PpomuxError(cannot_draw(error)) from None
        if picture.ndim not in (2, 3) or picture.dtype.kind not in "biuf":
            raise PpomuxError(f"{self.name} must draw an array of rows, columns and colours, got {picture!r:.60}")
        if picture.dtype.kind in "bf" and picture.max() <= 1:
            picture = np.round(255.0 * picture)
        picture = np.atleast_3d(picture.clip(0, 255).astype(np.uint8))
        picture = picture[..., [0, 0, 0]] if picture.shape[2] < 3 else picture
        return wire.PICTURE_HEAD.pack(wire.PICTURE, *picture.shape[:2]) + picture[..., :3].tobytes()

    def _call(self, request: Any) -> bytes:
        """A call that fails is the caller's error, and leaves the env running."""
        try:
            match request:
                case {"set": str(name), "value": value}:
                    self.env.set_wrapper_attr(name, value)
                    result = None
                case {"call": str(name), "args": args, "kwargs": kwargs} if self.env.has_wrapper_attr(name):
                    found = self.env.get_wrapper_attr(name)
                    result = found(*args, **kwargs) if callable(found) else found
                case {"get": str(name)} if self.env.has_wrapper_attr(name):
                    found = self.env.get_wrapper_attr(name)
                    result = {"method": True} if callable(found) else {"value": found}
                case {"call": str(name)} | {"get": str(name)}:
                    return values.encode({"missing": f"{self.name} has no attribute {name!r}"}, name)
                case _:
                    raise PpomuxError("the request is neither a call nor a setting")
            return values.encode({"result": result}, name)
        except Exception as error:
            text = str(error) if isinstance(error, PpomuxError) else traceback.format_exc().rstrip()
            return values.encode({"error": text}, "")


def _keepers_of_statistics(env: gym.Env) -> Iterator[str]:
    """The wrappers that scale by a running mean and variance, as NormalizeObservation does."""
    while isinstance(env, gym.Wrapper):
        running = [part for part in vars(env).values() if all(hasattr(part, name) for name in ("mean", "var", "count"))]
        if running and getattr(env, "update_running_mean", True):
            yield type(env).__name__
        env = env.env


def _one_number(reward: Any) -> float:
    if np.size(reward) != 1 or reward is None:
        raise PpomuxError(f"the reward must be one number, got {reward!r:.80}")
    return float(np.asarray(reward).item())
