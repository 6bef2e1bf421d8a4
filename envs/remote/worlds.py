"""A table whose seats are the agents of PettingZoo games, each in a world of its own. No I/O.

A seat's row leads from one decision of its agent to the next, and holds all the reward that came between.
"""

import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import msgspec
import numpy as np

from ppomux.envs import seats
from ppomux.envs.batches import take
from ppomux.envs.driver import CRITIC_INPUTS, PLAIN_START, Info, Start
from ppomux.envs.lineup import AGENT, GAME, GAME_OVER, GAME_RETURN, SIDE, Lineup, outcome, sides_of
from ppomux.envs.masks import Masks
from ppomux.envs.remote import wire
from ppomux.envs.remote.maker import seed_globals
from ppomux.envs.remote.separate import close_all, one_number
from ppomux.envs.remote.table import Answer, Outcome, Table, picture_message
from ppomux.net.errors import PpomuxError

LARGEST_STATE = 4096  # values. A larger state() is a picture, which the critic has no convolutions for
MOST_EMPTY_GAMES = 100  # in a row, in which no home agent appears


class News(NamedTuple):
    """What a game tells an agent. Unless its episode has ended, it must act now."""

    agent: Any
    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Info


def _in_turns(env: Any, actions: Mapping[Any, Any] | None) -> Iterator[News]:
    """Play one turn of an AEC env, if there is an action, and go on to the next agent that needs one."""
    if actions:
        env.step(actions[env.agent_selection])
    while env.agents:
        observation, reward, terminated, truncated, info = env.last()
        yield News(env.agent_selection, observation, one_number(reward), terminated, truncated, dict(info))
        if not (terminated or truncated):
            return
        env.step(None)


def _at_once(env: Any, actions: Mapping[Any, Any]) -> Iterator[News]:
    """Play one step of a parallel env. An agent that has left `env.agents` without a word has terminated."""
    observations, rewards, terminations, truncations, infos = env.step(dict(actions))
    for agent in dict.fromkeys([*actions, *env.agents]):
        truncated = truncations.get(agent, False)
        terminated = terminations.get(agent, False) or not (truncated or agent in env.agents)
        if agent in actions or not (terminated or truncated):
            reward = one_number(rewards.get(agent, 0))
            yield News(agent, observations.get(agent), reward, terminated, truncated, infos.get(agent, {}))


class _Kind:
    """The spaces that some of the agents have."""

    def __init__(self, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.observations, self.masks = wire.Layout(observation_space, "observation"), Masks(action_space)
        self.blank = self.observations.blank(1).tobytes()


@dataclass(eq=False)
class _Seat:
    number: int
    home: bool
    kind: int
    seen: bytes  # its last observation
    rows: deque[Outcome] = field(default_factory=deque)  # not yet sent
    asking: bool = False  # the client awaits a row
    within: bool = False  # the last row that it was given, sent or not, left its episode open
    early: float = 0.0  # reward that came before the agent's first decision, and goes into its first step


@dataclass(eq=False)
class _World:
    env: Any
    number: int
    seats: list[_Seat]
    games: int = 0
    start: Start = PLAIN_START  # of the next game
    playing: bool = False
    seat_of: dict[Any, _Seat] = field(default_factory=dict)  # by agent, in this game
    deciding: dict[_Seat, Any] = field(default_factory=dict)  # the agents whose actions the game waits for
    actions: dict[Any, Any] = field(default_factory=dict)
    scores: dict[Any, float] = field(default_factory=dict)  # of the agents that have appeared
    checksum: int = 0
    last_home: tuple[_Seat, Outcome] | None = None  # an ending that waits, so that it can carry the game's result


class Worlds(Table):
    """A new game begins when all seats of its world have asked for a start."""

    def __init__(self, envs: Sequence[Any], numbers: Sequence[int], name: str, agents: Sequence[str], opposed: bool):
        """`numbers` are the worlds'. `agents` and `opposed` are as for `sides_of`."""
        first, self._name = envs[0], name
        if not getattr(first, "possible_agents", None):
            raise PpomuxError(f"{name} must list every agent that may appear in possible_agents")
        self._agents = {str(agent): agent for agent in first.possible_agents}
        self._places = {agent: place for place, agent in enumerate(first.possible_agents)}
        spaces = {text: (first.observation_space(a), first.action_space(a)) for text, a in self._agents.items()}
        distinct = [pair for n, pair in enumerate(spaces.values()) if pair not in list(spaces.values())[:n]]
        kinds = {text: distinct.index(pair) for text, pair in spaces.items()}
        self._sides, self._in_turn = sides_of(kinds, agents, opposed)
        self._kinds, self._mixed = [_Kind(*pair) for pair in distinct], len(distinct) > 1
        self._options = max(kind.masks.size for kind in self._kinds)
        whole = [gym.spaces.Tuple(parts) for parts in zip(*distinct, strict=True)] if self._mixed else distinct[0]
        super().__init__(len(envs) * len(kinds), *whole)

        order, home = [kinds[text] for side in self._sides for text in side], len(self._sides[0])
        self._seats = [
            _Seat(n, n % len(order) < home, kind, self._kinds[kind].blank) for n, kind in enumerate(order * len(envs))
        ]
        self._size = len(order)
        self._worlds = [
            _World(env, number, self._seats[n * self._size : (n + 1) * self._size])
            for n, (env, number) in enumerate(zip(envs, numbers, strict=True))
        ]
        self._turns, self._empty = hasattr(first, "agent_iter"), 0  # games begun since one had a home agent
        self._has_state = _has_state(first)
        lineup = Lineup(self._size, home, len(self._sides) if self._in_turn else 1, list(kinds), order * self._mixed)
        metadata = getattr(first, "metadata", {})
        self.hello |= {
            "env_id": name,
            "render_fps": metadata.get("render_fps"),
            "draws": "rgb_array" in metadata.get("render_modes", ()),
            "progress": hasattr(first.unwrapped, "training_progress"),
            "coupled": True,
            "same_step": True,
            "lineup": msgspec.to_builtins(lineup),
        }

    def reset(self, those: Sequence[int], starts: Sequence[Start], answer: Answer) -> None:
        """No agent can be reset alone, so a reset in mid-episode, or with a seed or options, gives the game up."""
        for number, start in zip(those, starts, strict=True):
            world, seat = self._worlds[number // self._size], self._seats[number]
            if start != PLAIN_START and not seat.number % self._size:
                world.start = start
            if seat.within or start != PLAIN_START or (world.last_home and world.last_home[0] is seat):
                self._give_up(world)
            seat.rows.clear()
            seat.asking = True
        self._go_on(those, answer)

    def step(self, where: seats.Rows, actions: np.ndarray, restart: np.ndarray, answer: Answer) -> None:
        batch, those = self.actions.unpack(actions), seats.listed(where, self.size)
        for row, (number, restarts) in enumerate(zip(those, restart.tolist(), strict=True)):
            world, seat = self._worlds[number // self._size], self._seats[number]
            if restarts and seat.within and not seat.rows:  # the client has found its last row unusable
                self._give_up(world)
                seat.rows.clear()
            elif not restarts and not seat.rows and seat in world.deciding:
                world.actions[world.deciding[seat]] = take(batch[seat.kind] if self._mixed else batch, row)
            seat.asking = True
        self._go_on(those, answer)

    def set_progress(self, share: float) -> None:
        for world in self._worlds:
            world.env.unwrapped.training_progress = share

    def picture(self, seat: int) -> bytes:
        env = self._worlds[seat // self._size].env
        return picture_message(env, self._name, env.render)

    def close(self) -> None:
        close_all([world.env for world in self._worlds])

    def _go_on(self, those: Sequence[int], answer: Answer) -> None:
        """Play the worlds of these seats, until each needs something that it has not been given."""
        for world in (self._worlds[n] for n in dict.fromkeys(seat // self._size for seat in those)):
            answer.keep_up()
            while True:
                for seat in world.seats:
                    if seat.asking and seat.rows:
                        seat.asking = False
                        answer.add(seat.number, seat.rows.popleft())
                if world.playing and len(world.actions) == len(world.deciding):
                    actions, world.actions = world.actions, {}
                    self._hear(world, (_in_turns if self._turns else _at_once)(world.env, actions))
                elif not world.playing and all(seat.asking for seat in world.seats):
                    self._begin(world)
                else:
                    break

    def _begin(self, world: _World) -> None:
        seed, options = world.start
        world.start = None, options  # they hold again if no home agent appears in this game
        options, self._empty = dict(options or {}), self._empty + 1
        if self._empty > MOST_EMPTY_GAMES + len(self._worlds):
            raise PpomuxError(f"no agent that learns has appeared in {MOST_EMPTY_GAMES} games of {self._name}")
        first = options.pop(SIDE, world.number + world.games) % len(self._sides) if self._in_turn else 0
        agents = [self._agents[text] for side in self._sides[first:] + self._sides[:first] for text in side]
        world.seat_of = dict(zip(agents, world.seats, strict=True))
        world.games, world.playing, world.scores, world.checksum = world.games + 1, True, {}, 0
        if seed is not None:
            seed_globals(seed)
        began = world.env.reset(seed=seed, options=options or None)
        if self._turns:
            self._hear(world, _in_turns(world.env, None))
        else:
            observations, infos = began
            self._hear(world, (News(a, observations[a], 0, False, False, infos.get(a, {})) for a in world.env.agents))

    def _hear(self, world: _World, news: Iterator[News]) -> None:
        """Turn what the agents are told into their seats' rows."""
        world.deciding, state = {}, None
        for agent, observation, reward, terminated, truncated, given in news:
            if (seat := world.seat_of.get(agent)) is None:
                raise PpomuxError(f"the agent {agent!r} of {self._name} is not among its possible_agents")
            ended, kind = terminated or truncated, self._kinds[seat.kind]
            if observation is not None or not ended:
                seat.seen = kind.observations.pack(observation)
            world.scores[agent] = world.scores.get(agent, 0.0) + reward
            world.checksum = zlib.crc32(seat.seen, world.checksum)
            info = {**given, AGENT: self._places[agent]}
            if (mask := self._mask(kind, observation, given, ended)) is not None:
                info["action_mask"] = mask
            if seat.home and self._has_state and CRITIC_INPUTS not in info:
                info[CRITIC_INPUTS] = state = np.ravel(world.env.state()).astype("f4") if state is None else state
            seen = seat.seen
            if self._mixed:
                seen = b"".join(seen if other is kind else other.blank for other in self._kinds)
            if seat.home:
                self._release(world)
            if not ended:
                world.deciding[seat] = agent
            # A home agent whose game ends before its first turn still gets a row, or its reward would be lost.
            if not seat.within and (seat.home or not ended):
                seat.rows.append((seen, 0.0, False, False, info | {GAME: world.games}))
                seat.within, seat.early = True, reward
                if not ended:
                    continue
                reward = 0.0
            if seat.within:
                row = seen, reward + seat.early, terminated, truncated, info
                seat.within, seat.early = not ended, 0.0
                if ended and seat.home and not any(other.within and other.home for other in world.seats):
                    world.last_home = seat, row
                else:
                    seat.rows.append(row)
        if not world.deciding:
            self._finish(world)

    def _mask(self, kind: _Kind, observation: Any, info: Info, ended: bool) -> np.ndarray | str | None:
        """All agents' masks have one length. After an ending every option counts as legal, as none is carried out."""
        mask = info.get("action_mask", observation.get("action_mask") if isinstance(observation, Mapping) else None)
        if mask is None:
            return None
        flat = np.ones(kind.masks.size, bool) if ended else kind.masks.flat_or_objection(mask, ended=False)
        if isinstance(flat, str):
            return flat
        return np.pad(flat != 0, (0, self._options - len(flat))) if self._mixed else flat != 0

    def _finish(self, world: _World) -> None:
        if world.last_home:
            info, self._empty, world.start = world.last_home[1][4], 0, PLAIN_START
            home = next(side for side in self._sides if world.seat_of[self._agents[side[0]]].home)
            info |= {GAME_OVER: world.checksum, GAME_RETURN: self._score(world, home)}
            if others := [self._score(world, side) for side in self._sides if side is not home]:
                info |= outcome(info[GAME_RETURN], max(others))
            self._release(world)
        self._give_up(world)

    def _score(self, world: _World, side: Sequence[str]) -> float:
        scores = [world.scores[self._agents[text]] for text in side if self._agents[text] in world.scores]
        return sum(scores) / max(1, len(scores))

    def _release(self, world: _World) -> None:
        if world.last_home:
            (seat, row), world.last_home = world.last_home, None
            seat.rows.append(row)

    def _give_up(self, world: _World) -> None:
        """End the game. An agent that is still in it gets a row that is no transition, as after a fault."""
        self._release(world)
        for seat in world.seats:
            if seat.within:
                seat.rows.append((self.observations.blank(1).tobytes(), 0.0, False, True, {"fault": True}))
            seat.within, seat.early = False, 0.0
        world.playing, world.deciding, world.actions = False, {}, {}


def _has_state(env: Any) -> bool:
    env.reset()
    try:
        return 0 < np.asarray(env.state(), float).size <= LARGEST_STATE
    except (NotImplementedError, TypeError, ValueError):  # it has none, or one that is not an array
        return False
