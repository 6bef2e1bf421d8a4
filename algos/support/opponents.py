"""Whom a game's learners play against: fixed opponents, and in self-play the run's own policy, new and old."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from ppomux.algos.support import agent as agents
from ppomux.algos.support import checkpoint, foreign, ranks
from ppomux.algos.support.options import RunArgs
from ppomux.envs.batches import difference, row_of_info, take
from ppomux.envs.lineup import AGENT
from ppomux.envs.opposed import Opponent, Opposed, Policy
from ppomux.envs.remote.wire import Layout
from ppomux.net.errors import PpomuxError

RANDOM = "random"
FIRST_RATING = 1000.0
SNAPSHOTS = 50  # taken in a whole run, unless --snapshot-interval says otherwise
NEWEST_SHARE = 0.5  # of the games of self-play
FIXED_SHARE = 0.25  # of all games, where self-play has fixed opponents too
Spaces = tuple[gym.Space, gym.Space]


class Fixed:
    """The opponents that --opponent names. `algorithm` is the file for any run that no stock one trained."""

    def __init__(self, names: Sequence[str], envs: Any, algorithm: str | None = None, *, sample: bool = False) -> None:
        self._kinds: dict[int, Spaces] = envs.away_spaces
        self._names, self._agents = list(dict.fromkeys(names)), envs.description["lineup"]["agents"]
        self._makers = [self._load(name, algorithm, sample) for name in self._names]
        for kind, (observation_space, _) in self._kinds.items():
            if self._names and not any(kind in makers for makers in self._makers):
                raise PpomuxError(f"no --opponent fits the agents that observe {observation_space}: add one, or random")

    def fresh(self, seed: int) -> list[Opponent]:
        """Each with an empty memory. The agents that one does not fit are played by the first that does."""
        own = [{kind: make(seed) for kind, make in makers.items()} for makers in self._makers]
        others = {kind: policy for policies in reversed(own) for kind, policy in policies.items()}
        return [Opponent(name, others | policies) for name, policies in zip(self._names, own, strict=True)]

    def _load(self, name: str, algorithm: str | None, sample: bool) -> dict[int, Callable[[int], Policy]]:
        """For each kind of agent that it fits, a function from a seed to a new policy."""
        make: Callable[[Spaces, int], Policy]
        known: Spaces | None = None
        if name == RANDOM:
            make = lambda spaces, seed: foreign.baseline(spaces[1], seed)  # noqa: E731
        elif foreign.is_onnx(name):
            graph = foreign.Graph(name)
            known = checkpoint.spaces(graph.metadata) if "observation_space" in graph.metadata else None
            make = lambda spaces, _: foreign.GraphPolicy(graph, *spaces)  # noqa: E731
        elif ":" in name and not os.path.exists(name):
            function = foreign.load_function(name, "opponent")
            make = lambda spaces, _: _OneByOne(name, function, spaces[1], self._agents)  # noqa: E731
        elif os.path.exists(os.path.expanduser(name)):
            saved = checkpoint.choose(name)
            agent = agents.load_agent(saved, None if saved["origin"]["stock"] else algorithm)
            known = checkpoint.spaces(saved)
            make = lambda *_: agents.AgentPolicy(agent, sample=sample)  # noqa: E731
        else:
            raise PpomuxError(f"an opponent is a run, FILE.onnx, module:function or random, and there is no {name}")
        fitting = {kind: spaces for kind, spaces in self._kinds.items() if known in (None, spaces)}
        if known and not fitting:
            words = next(filter(None, map(difference, known, next(iter(self._kinds.values())))))
            raise PpomuxError(f"the opponent {name} is for agents with {words[0]}, but the opponents have {words[1]}")
        return {kind: functools.partial(make, spaces) for kind, spaces in fitting.items()}


class _OneByOne:
    """Asks a user's function for each agent's action. A class gets an instance for each episode, to remember in."""

    def __init__(self, name: str, function: Callable, action_space: gym.Space, names: Sequence[str]) -> None:
        self._name, self._function, self._names = name, function, names
        self._layout = Layout(action_space, "its action")
        self._askers: dict[int, tuple[Callable, int]] = {}  # by seat, each with the number of its parameters

    def __call__(self, observations: Any, info: dict[str, Any]) -> Any:
        rows = []
        for row, (env, first) in enumerate(zip(info["env_id"].tolist(), info["episode_start"], strict=True)):
            theirs = row_of_info(info, row) | ({AGENT: self._names[info[AGENT][row]]} if self._names else {})
            try:
                if first:
                    ask = self._function() if isinstance(self._function, type) else self._function
                    self._askers[env] = ask, len(inspect.signature(ask).parameters)
                ask, arguments = self._askers[env]
                action = ask(*(take(observations, row), theirs)[:arguments])
                rows.append(np.frombuffer(self._layout.pack(action), np.uint8))
                if wrong := self._layout.not_finite(rows[-1][None]):
                    raise ValueError(f"it {wrong[0]}")
            except Exception as error:
                raise PpomuxError(f"the opponent {self._name} failed: {foreign.one_line(error)}") from None
        return self._layout.unpack(np.stack(rows))


@dataclass(eq=False)
class _Snapshot:
    step: int
    rating: float
    agent: Any
    opponent: Opponent


class League:
    """Chooses each training game's opponent, and in self-play keeps the pool and the learner's Elo rating.

    A snapshot keeps the rating that the learner had then, so the rating rises while the learner beats its past.
    """

    def __init__(self, envs: Opposed, args: RunArgs, algorithm: str, seed: int) -> None:
        self._envs, self._args, self._rng = envs, args, np.random.default_rng(seed)
        self._fixed = Fixed(args.opponent, envs, algorithm, sample=True).fresh(seed)
        self._interval = args.snapshot_interval or max(1, args.total_timesteps // SNAPSHOTS)
        self._pool: list[_Snapshot] = []
        self.rating = FIRST_RATING
        # The first games open before the agent exists. Their opponents begin at random, and then become the newest.
        self._newest = self._past = Opponent("newest", {0: foreign.baseline(envs.single_action_space, seed)})
        envs.choose = self._choose

    def begin(self, agent: Any, step: int, saved: checkpoint.Checkpoint) -> None:
        """`saved` is the checkpoint of a run that is resumed."""
        if self._args.self_play:
            self._agent, self._newest.policies[0] = agent, agents.AgentPolicy(agent, sample=True)
            state = saved.get("league") or {"rating": FIRST_RATING, "pool": []}
            self.rating = state["rating"]
            for entry in state["pool"][-self._args.pool_size :]:
                self._add(entry["step"], entry["rating"]).load_state_dict(entry["agent"])
            self._move_on(step)

    def report(self, step: int) -> dict[str, float]:
        """Take in a rollout's results, over all ranks, and return TensorBoard's scalars."""
        ratings = {snapshot.opponent.name: snapshot.rating for snapshot in self._pool}
        ours, self._envs.results = [(opponent.name, score) for opponent, score in self._envs.results], []
        results = [result for theirs in ranks.gather(ours) for result in theirs]
        scalars = {}
        for number, opponent in enumerate(self._fixed):
            if wins := [score == 1 for name, score in results if name == opponent.name]:
                scalars[f"opponents/{label(number, opponent)}/win_rate"] = float(np.mean(wins))
        if self._args.self_play:
            rated = [(ratings[name], score) for name, score in results if name in ratings]
            surprise = sum(score - 1 / (1 + 10 ** ((theirs - self.rating) / 400)) for theirs, score in rated)
            self.rating += float(400 * surprise / (len(rated) + 50))  # 8 points a game, but many cannot overshoot
            self._move_on(step)
            scalars |= {"self_play/rating": self.rating, "self_play/pool": len(self._pool)}
        return scalars

    def state(self) -> dict[str, Any]:
        pool = [{"step": s.step, "rating": s.rating, "agent": s.agent.state_dict()} for s in self._pool]
        return {"rating": self.rating, "pool": pool}

    def _choose(self) -> Opponent:
        if self._fixed and (not self._args.self_play or self._rng.random() < FIXED_SHARE):
            return self._fixed[self._rng.integers(len(self._fixed))]
        return self._newest if self._rng.random() < NEWEST_SHARE else self._past

    def _move_on(self, step: int) -> None:
        """One snapshot serves all the games that begin in a rollout, so that its moves are computed in one batch."""
        if not self._pool or step >= self._pool[-1].step + self._interval:
            if len(self._pool) >= self._args.pool_size:  # any may go, so a few old styles stay. All ranks draw alike
                del self._pool[np.random.default_rng(step).integers(len(self._pool))]
            self._add(step, self.rating)
        self._past = self._pool[self._rng.integers(len(self._pool))].opponent

    def _add(self, step: int, rating: float) -> Any:
        agent = copy.deepcopy(self._agent)
        opponent = Opponent(f"step {step}", {0: agents.AgentPolicy(agent, sample=True)})
        self._pool.append(_Snapshot(step, rating, agent, opponent))
        return agent


def label(number: int, opponent: Opponent) -> str:
    """A fixed opponent's name as one part of a TensorBoard tag. Two paths may end alike, hence the number."""
    return f"{number + 1}_{os.path.basename(os.path.normpath(opponent.name))}"
