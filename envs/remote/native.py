"""A table whose seats are the sub-envs of one vector env, which steps them all at once. No I/O."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from ppomux.envs import seats
from ppomux.envs.batches import take
from ppomux.envs.driver import PLAIN_START, Info, Start
from ppomux.envs.remote import wire
from ppomux.envs.remote.maker import seed_globals
from ppomux.envs.remote.table import Answer, Table, picture_message
from ppomux.net.errors import PpomuxError


class Native(Table):
    """Whatever the vector env's autoreset mode, each seat gets its episode's true last observation, and then the next
    one's first.

    A vector env need not be able to reset some of its envs alone. So a seat that leaves in mid-episode waits until
    that episode ends by itself, unless all leave together.
    """

    def __init__(self, env: VectorEnv, name: str) -> None:
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self._env, self._name = env, name
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._everyone = np.arange(self.size)
        # The seats that await an outcome; those of them that want an episode's start; those whose episode has ended.
        self._asking, self._starting, self._ended = np.zeros((3, self.size), bool)
        self._firsts: list[tuple[np.ndarray, wire.Outcomes]] = []  # starts that no seat has asked for yet
        self._start: Start | None = PLAIN_START  # what a reset of all should use, if one has been asked for
        self._actions = self.actions.blank(self.size)
        limit = getattr(env.spec, "max_episode_steps", None) or getattr(env, "max_episode_steps", None)
        self.hello |= {key: env.metadata.get(key) for key in ("render_fps", "objectives")}
        self.hello |= {"env_id": name, "max_episode_steps": limit, "progress": hasattr(env, "training_progress")}
        self.hello |= {"draws": "rgb_array" in env.metadata.get("render_modes", ())}
        self.hello |= {"coupled": True, "same_step": self._mode != AutoresetMode.NEXT_STEP}

    def reset(self, those: Sequence[int], starts: Sequence[Start], answer: Answer) -> None:
        self._asking[those] = self._starting[those] = True
        if starts[0] != PLAIN_START and len(those) == self.size:
            self._start = starts[0]
        self._go_on(answer)

    def step(self, where: seats.Rows, actions: np.ndarray, restart: np.ndarray, answer: Answer) -> None:
        ignored = self._everyone[where][restart]
        legal = self._actions[ignored]
        self._actions[where] = actions
        self._actions[ignored] = legal  # the vector env may check these too
        self._asking[where], self._starting[where] = True, restart
        self._go_on(answer)

    def _go_on(self, answer: Answer) -> None:
        if _all(self._starting) and (self._start or not _all(self._ended)):
            (seed, options), self._start, self._firsts = self._start or PLAIN_START, None, []
            if seed is not None:
                seed_globals(seed)
            self._ended[:] = False
            self._tell(self._asking, self._first(*self._env.reset(seed=seed, options=options)), answer)
        while True:
            for waiting, outcomes in self._firsts:
                self._tell(wanted := waiting & self._starting, outcomes, answer)
                self._ended[wanted] = waiting[wanted] = False
            self._firsts = [first for first in self._firsts if first[0].any()]
            if not _all(self._asking):
                return
            self._step_all(answer)

    def _step_all(self, answer: Answer) -> None:
        observations, rewards, terminated, truncated, info = self._env.step(self.actions.unpack(self._actions))
        if np.shape(rewards) != (self.size,):
            raise PpomuxError(f"{self._name} must give one reward for each env, and gave shape {np.shape(rewards)}")
        rows = self.observations.pack_batch(observations, self.size, PpomuxError)
        endings = np.asarray(terminated, bool), np.asarray(truncated, bool)
        outcomes = wire.Outcomes(np.asarray(rewards), rows, *endings, self._columns(info))
        told, self._ended = ~self._starting | self._ended, outcomes.terminated | outcomes.truncated
        if self._mode == AutoresetMode.NEXT_STEP or not self._ended.any():
            self._tell(told, outcomes, answer)
            return
        if self._mode == AutoresetMode.DISABLED:
            self._tell(told, outcomes, answer)
            firsts = self._first(*self._env.reset(options={"reset_mask": self._ended.copy()}))
        else:
            firsts = self._first(observations, info)
            self._tell(told & ~self._ended, outcomes, answer)
            self._tell(told & self._ended, self._last(outcomes, info), answer)
        self._firsts.append((self._ended.copy(), firsts))

    def _first(self, observations: Any, info: Info) -> wire.Outcomes:
        rows, nothing = self.observations.pack_batch(observations, self.size, PpomuxError), np.zeros(self.size, bool)
        return wire.Outcomes(np.zeros(self.size), rows, nothing, nothing, self._columns(info))

    def _last(self, outcomes: wire.Outcomes, info: Info) -> wire.Outcomes:
        """In the same-step mode, the end of an episode lies in the info."""
        if "final_obs" not in info:
            raise PpomuxError(f'{self._name} resets in the same step, so it must give info["final_obs"] at an ending')
        rows, final = outcomes.observations.copy(), info["final_obs"]
        for seat in np.flatnonzero(self._ended).tolist():
            rows[seat] = np.frombuffer(self.observations.pack(take(final, seat)), np.uint8)
        return outcomes._replace(observations=rows, info=self._columns(info.get("final_info", {})))

    def _columns(self, info: Info) -> Info:
        columns = {key: wire.as_numbers(column) for key, column in info.items() if "final_" not in key[:7]}
        kept = {key: c for key, c in columns.items() if c is not None and c.shape[:1] == (self.size,)}
        return {key: column for key, column in kept.items() if key[:1] != "_" or key[1:] in kept}

    def _tell(self, told: np.ndarray, outcomes: wire.Outcomes, answer: Answer) -> None:
        if _all(told):
            answer.add_batch(self._everyone, outcomes)
            self._asking[:] = self._starting[:] = False
        elif len(those := told.nonzero()[0]):
            answer.add_batch(those, outcomes.only(those))
            self._asking[those] = self._starting[those] = False

    def set_progress(self, share: float) -> None:
        vars(self._env)["training_progress"] = share

    def picture(self, seat: int) -> bytes:
        return picture_message(self._env, self._name, lambda: (self._env.render() or ())[seat])

    def close(self) -> None:
        self._env.close()


def _all(mask: np.ndarray) -> bool:
    return np.count_nonzero(mask) == len(mask)


class EnvPool(VectorEnv):
    """A pool takes its seed only as it is made, so a reset with a seed makes a new one."""

    def __init__(self, task: str, num_envs: int, **kwargs: Any) -> None:
        envpool = importlib.import_module("envpool")
        if task not in envpool.list_all_envs():
            raise PpomuxError(f"unknown env envpool:{task}: envpool.list_all_envs() has the ids")
        kwargs = {"num_threads": 1} | kwargs | {"num_envs": num_envs}  # a server has one core
        self._make = lambda seed: envpool.make_gymnasium(task, **kwargs, seed=seed % 2**30)
        self._pool, self.num_envs = self._make(0), num_envs
        self.single_observation_space, self.single_action_space = self._pool.observation_space, self._pool.action_space
        self.max_episode_steps = self._pool.config["max_episode_steps"]
        self.metadata, self.render_mode = dict(self._pool.metadata), kwargs.get("render_mode")

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        if seed is not None:
            self._pool.close()
            self._pool = self._make(seed)
        return self._pool.reset(options=options)

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def render(self) -> Any:
        return tuple(self._pool.render(np.arange(self.num_envs, dtype=np.int32)))

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()
