"""A game's vector env as its learners see it: the opponents' seats are played from here, and hidden."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import msgspec
import numpy as np

from ppomux.envs.batches import merge_infos, take
from ppomux.envs.driver import PLAIN_START, Info, Results, Start
from ppomux.envs.lineup import GAME, Lineup
from ppomux.envs.masks import Masks
from ppomux.envs.remote.wire import Layout
from ppomux.envs.vector import SocketVectorEnv

# A batch of observations and its info → a batch of actions. The info has `env_id` and `episode_start`.
Policy = Callable[[Any, Info], Any]


class Opponent(NamedTuple):
    name: str
    policies: dict[int, Policy]  # one for each kind of agent that it plays


class Opposed:
    """It has the asynchronous face of a `SocketVectorEnv`. Set `choose` before the first reset."""

    choose: Callable[[], Opponent]  # asked at the start of each game

    def __init__(self, envs: SocketVectorEnv) -> None:
        self._envs, self._lineup = envs, (lineup := msgspec.convert(envs.description["lineup"], Lineup))
        spaces: tuple[Any, Any] = envs.single_observation_space, envs.single_action_space
        pairs = list(zip(*spaces, strict=True)) if lineup.kinds else [spaces]
        self._kind_of = np.resize(lineup.kinds or [0], envs.num_envs)
        self._home = np.arange(envs.num_envs) % lineup.seats < lineup.home
        self._seats, self._ids = np.flatnonzero(self._home), self._home.cumsum() - 1  # of an id, and of a home seat
        self.num_envs = len(self._seats)
        self.single_observation_space, self.single_action_space = pairs[self._kind_of[0]]
        # The opponents' observation and action space, for each of their kinds.
        self.away_spaces: dict[int, tuple[gym.Space, gym.Space]] = {
            kind: pairs[kind] for kind in self._kind_of[~self._home].tolist()
        }
        self.results: list[tuple[Opponent, float]] = []  # of games since it was last emptied: 1, ½ or 0 for home

        self._options = [Masks(action_space).size for _, action_space in pairs]
        self._layouts = [Layout(action_space, "action") for _, action_space in pairs]
        self._offsets = np.cumsum([0, *(layout.size for layout in self._layouts)])
        self._all_actions = Layout(envs.single_action_space, "action")
        self._actions = self._all_actions.blank(envs.num_envs)
        self._games: dict[int, tuple[int, Opponent]] = {}  # by world: its newest game, and the opponent in that
        self._against: dict[int, Opponent] = {}  # by seat
        self._unstarted = np.flatnonzero(~self._home).tolist()
        # The home seats' rows, from their arrival until `recv`.
        self._layout = Layout(self.single_observation_space, "observation")
        self._observations, self._rewards = self._layout.blank(self.num_envs), np.zeros(self.num_envs)
        self._terminated, self._truncated, self._ready = np.zeros((3, self.num_envs), bool)
        self._infos: list[tuple[np.ndarray, Info]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def __enter__(self) -> "Opposed":
        return self

    def __exit__(self, *exception: object) -> None:
        self._envs.close()

    @property
    def idle(self) -> np.ndarray:
        seats = self._envs.idle
        ids = self._ids[seats[self._home[seats]]]
        return ids[~self._ready[ids]]

    def reset(self, *, seed: Sequence[int | None]) -> tuple[Any, Info]:
        self.start({env: (its, None) for env, its in enumerate(seed)})
        self.wait(self.num_envs)
        waiting = ~self._ready
        observations, *_, info = self._hand_over(np.arange(self.num_envs))
        return observations, info | {"waiting": waiting, "_waiting": waiting.copy()}

    def start(self, starts: Mapping[int, Start]) -> None:
        ours = {int(self._seats[env]): start for env, start in starts.items()}
        self._envs.start(dict.fromkeys(self._unstarted, PLAIN_START) | ours)
        self._unstarted = []

    def send(self, actions: Any, ids: np.ndarray) -> None:
        self._note(self._seats[ids], actions)
        self._send(self._seats[ids])

    def wait(self, at_least: int = 1, patience: float | None = None) -> bool:
        """Let the opponents play until enough home seats are ready, as `SocketVectorEnv.wait` does."""
        envs, give_up = self._envs, None
        while (ready := np.count_nonzero(self._ready)) < at_least:
            if ready and patience is not None:
                give_up = give_up or time.monotonic() + patience
                if time.monotonic() > give_up:
                    break
            if not envs.wait(envs.num_envs, patience):
                break
            self._take(*envs.recv())
        return bool(self._ready.any())

    def recv(self, at_least: int = 1, patience: float | None = None) -> Results:
        self.wait(at_least, patience)
        results = self._hand_over(ids := np.flatnonzero(self._ready))
        results[4]["env_id"] = ids
        return results

    def settle(self) -> None:
        while self.wait(self.num_envs):
            self.recv()

    def render(self, ids: Sequence[int]) -> tuple[np.ndarray, ...] | None:
        return self._envs.render(self._seats[list(ids)].tolist())

    def _take(self, observations: Any, rewards: Any, terminated: Any, truncated: Any, info: Info) -> None:
        """Keep the home rows, and answer the others."""
        seats = info.pop("env_id")
        home, ended, firsts = (
            self._home[seats],
            terminated | truncated,
            info.get(f"_{GAME}", np.zeros(len(seats), bool)),
        )
        for row in np.flatnonzero(firsts).tolist():
            seat, game = int(seats[row]), info[GAME][row]
            if self._games.get(world := seat // self._lineup.seats, (None,))[0] != game:
                self._games[world] = game, self.choose()
            self._against[seat] = self._games[world][1]
        for row in np.flatnonzero(home & info.get("_metric_win", False)).tolist():
            self.results.append((self._against[seats[row]], info["metric_win"][row] + info["metric_draw"][row] / 2))

        if home.any():
            ids, (seen, theirs) = self._ids[seats[home]], self._rows(observations, info, home, self._kind_of[0])
            self._observations[ids] = self._layout.pack_batch(seen, len(ids), ValueError)
            self._rewards[ids], self._ready[ids] = rewards[home], True
            self._terminated[ids], self._truncated[ids] = terminated[home], truncated[home]
            self._infos.append((ids, theirs))

        batches: dict[tuple[Policy, int], list[int]] = {}
        for row in np.flatnonzero(~home & ~ended).tolist():
            kind = self._kind_of[seats[row]]
            batches.setdefault((self._against[seats[row]].policies[kind], kind), []).append(row)
        for (policy, kind), rows in batches.items():
            (chosen := np.zeros(len(seats), bool))[rows] = True
            seen, theirs = self._rows(observations, info, chosen, kind)
            self._note(seats[chosen], policy(seen, theirs | {"env_id": seats[chosen], "episode_start": firsts[chosen]}))
        self._send(seats[~home])

    def _rows(self, observations: Any, info: Info, rows: np.ndarray, kind: int) -> tuple[Any, Info]:
        """Some rows of one kind of agent, in that kind's own spaces, and without the info that only others have."""
        keys = [key for key in info if f"_{key}" in info and info[f"_{key}"][rows].any()]
        theirs = {name: info[name][rows] for key in keys for name in (key, f"_{key}")}
        if self._lineup.kinds and theirs.get("action_mask", rows).ndim == 2:
            theirs["action_mask"] = theirs["action_mask"][:, : self._options[kind]]
        return take(observations[kind] if self._lineup.kinds else observations, rows), theirs

    def _note(self, seats: np.ndarray, actions: Any) -> None:
        """The seats are all of one kind."""
        if len(seats):
            kind = self._kind_of[seats[0]]
            packed = self._layouts[kind].pack_batch(actions, len(seats), ValueError)
            self._actions[seats, self._offsets[kind] : self._offsets[kind + 1]] = packed

    def _send(self, seats: np.ndarray) -> None:
        if len(seats):
            self._envs.send(self._all_actions.unpack(self._actions[seats]), seats)

    def _hand_over(self, ids: np.ndarray) -> Results:
        rows = np.zeros(self.num_envs, np.intp)
        rows[ids] = np.arange(len(ids))
        info = merge_infos([(rows[theirs], columns) for theirs, columns in self._infos], len(ids))
        self._infos, self._ready[:] = [], False
        observations = self._layout.unpack(self._observations[ids])
        return observations, self._rewards[ids], self._terminated[ids], self._truncated[ids], info
