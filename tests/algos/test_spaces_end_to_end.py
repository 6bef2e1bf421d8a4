"""For any spaces, the whole way from an env to the network and back, and on into the export."""

import gymnasium as gym
import numpy as np
import onnxruntime
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from ppomux.algos import ppo_continuous, ppo_hybrid, ppo_recurrent
from ppomux.algos.support.agent import decide
from ppomux.envs.batches import assemble, choices, leaves, split
from ppomux.exports.graph import to_onnx
from tests.helpers import Wired

FLOAT_BOUNDS = [(-1, 1), (5, 35), (-2000, 2000), (0.1, 0.3), (0, np.inf), (-np.inf, -7), (-np.inf, np.inf)]
WHOLE_BOUNDS = [(0, 1), (0, 3), (2, 9), (0, 100)]
SHAPES = [(), (1,), (3,), (2, 2)]
PICTURES = [(7, 7, 1), (6, 9), (3, 5, 8), (2, 6, 6, 2), (26, 25, 1), (1, 37, 38)]


def boxes(shapes):
    floats = st.tuples(st.sampled_from(FLOAT_BOUNDS), st.sampled_from([np.float32, np.float64]))
    wholes = st.tuples(st.sampled_from(WHOLE_BOUNDS), st.sampled_from([np.uint8, np.int16, np.int64]))
    return st.builds(lambda kind, shape: Box(*kind[0], shape, kind[1]), floats | wholes, st.sampled_from(shapes))


def nested(parts):
    def containers(inner):
        dicts = st.dictionaries(st.sampled_from("zab"), inner, min_size=1).map(lambda parts: Dict(list(parts.items())))
        return dicts | st.lists(inner, min_size=1, max_size=2).map(Tuple)

    return st.recursive(parts, containers, max_leaves=3)


DISCRETE = st.one_of(
    st.builds(Discrete, st.integers(1, 4), start=st.integers(-2, 2)),
    st.sampled_from([[2, 3], [[2, 2], [3, 1]]]).map(lambda counts: MultiDiscrete(counts, start=np.negative(counts))),
    st.sampled_from([2, (1, 2)]).map(MultiBinary),
)
OBSERVATIONS = nested(boxes(SHAPES) | boxes(PICTURES) | DISCRETE)
ACTIONS = nested(boxes(SHAPES) | DISCRETE)


class Puppet(gym.Env):
    """Shows what it is told to, and keeps the last action that reached it."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space, self.shown, self.info = observation_space, action_space, None, {}

    def step(self, action):
        self.received = action
        return self.shown, 0.0, False, False, self.info


class Loop:
    """A server's table, the trainer's driver and an agent, joined without a socket."""

    def __init__(self, algorithm, observation_space, action_space):
        self.env = Puppet(observation_space, action_space)
        self.wired = Wired([self.env])
        self.driver = self.wired.driver
        torch.manual_seed(0)
        self.agent = algorithm.Agent(self.driver.observation_space, self.driver.action_space, {}, algorithm.Args())
        networks = getattr(self.agent, "experts", [self.agent])[0].actor
        self.head = [layer for layer in networks.modules() if isinstance(layer, torch.nn.Linear)][-1]
        for space in (observation_space, action_space):
            space.seed(0)
        self.env.shown = observation_space.sample()
        self.idle = self.agent.actions.for_env(np.zeros((1, self.agent.actions.size), np.float32))

    def exchange(self, actions):
        """Send a batch of one action, and return the agent's inputs for what comes back."""
        observations, *_, info = self.wired.step(actions)
        return self.agent.inputs(observations, info)

    @torch.no_grad()
    def act(self, inputs):
        return decide(self.agent, {name: torch.from_numpy(rows) for name, rows in inputs.items()})[0].numpy()

    def receive(self, outputs):
        """The leaves of what the env gets when the actor's last layer gives these outputs."""
        self.head.weight.data.zero_()
        self.head.bias.data = torch.tensor(outputs, dtype=torch.float32)
        self.exchange(self.agent.actions.for_env(self.act(self.exchange(self.idle))))
        assert self.env.received in self.env.action_space or self.env.action_space.contains(self.arrays())
        return [np.ravel(part) for part in split(self.env.action_space, self.env.received)]

    def arrays(self):
        space = self.env.action_space
        return assemble(space, [np.asarray(part) for part in split(space, self.env.received)])


def other_value(leaf, value, at):
    """A copy of a leaf's value that differs, within its space, in one place. None if there is no other."""
    changed = np.array(value)
    if isinstance(leaf, Box):
        low, high = leaf.low.flat[at], leaf.high.flat[at]
        ends = [end for end in (low, high) if np.isfinite(end)] + [np.clip(changed.flat[at] + 30.0, low, high)]
    else:
        count, start = (column[at] for column in choices(leaf))
        ends = [start, start + count - 1]
    changed.flat[at] = max(ends, key=lambda end: abs(float(end) - float(changed.flat[at])))
    return None if np.array_equal(changed, value) else changed


def check_every_observed_value_counts(loop):
    space, seen = loop.env.observation_space, []
    base = split(space, loop.env.shown)
    batches = [loop.exchange(loop.idle)]
    for number, leaf in enumerate(leaves(space)):
        size = int(np.prod(leaf.shape))
        for at in range(size) if size < 200 else [*range(0, size, 13), *range(size - 40, size)]:
            if (changed := other_value(leaf, base[number], at)) is not None:
                loop.env.shown = assemble(space, [*base[:number], changed, *base[number + 1 :]])
                batches.append(loop.exchange(loop.idle))
    hook = loop.head.register_forward_hook(lambda _, __, outputs: seen.append(outputs.flatten(1)))
    inputs = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    loop.act(inputs)
    hook.remove()
    assert ((seen[0][1:] - seen[0][0]).abs().amax(1) > 1e-8).all()
    return inputs


def check_actions(loop, rng):
    parts = leaves(loop.env.action_space)
    counts = [count for leaf in parts if not isinstance(leaf, Box) for count in choices(leaf)[0]]
    starts = [start for leaf in parts if not isinstance(leaf, Box) for start in choices(leaf)[1]]
    low, high = (np.concatenate([[], *(getattr(b, end).ravel() for b in parts if isinstance(b, Box))]) for end in END)

    def receive(options, value):
        logits = [9.0 * (option == np.arange(count)) for option, count in zip(options, counts, strict=True)]
        got = list(zip(parts, loop.receive(np.concatenate([*logits, np.full(len(low), value)])), strict=True))
        return [
            np.concatenate([[], *(x for leaf, x in got if isinstance(leaf, Box) == kind)]) for kind in (False, True)
        ]

    # Every option, and every bound, lies within the outputs that a policy starts near.
    for option in range(max(counts, default=0)):
        wanted = np.minimum(option, np.array(counts) - 1)
        assert receive(wanted, 0)[0].tolist() == (wanted + starts).tolist()
    sweep = np.array([receive([0] * len(counts), value)[1] for value in np.linspace(-1, 1, 21)])
    closed = np.isfinite(low) & np.isfinite(high)
    assert np.allclose(sweep[0, closed], low[closed]) and np.allclose(sweep[-1, closed], high[closed])
    assert (np.diff(sweep, axis=0) >= 0).all() and (sweep[15] >= sweep[5] + 1e-3).all()
    whole = np.concatenate([[], *([b.dtype.kind != "f"] * b.low.size for b in parts if isinstance(b, Box))]) > 0
    for column in np.flatnonzero(whole & (high - low < 10)):
        assert set(sweep[:, column]) == set(range(int(low[column]), int(high[column]) + 1))

    # However strongly the network wants them, nothing masked or out of bounds arrives.
    for value in (-1e6, 1e6) if counts or len(low) else ():
        legal = [rng.permutation(np.arange(count) < rng.integers(1, count + 1)) for count in counts]
        loop.env.info = {"action_mask": [legal, tuple(legal), np.concatenate(legal)][rng.integers(3)]} if counts else {}
        chosen = receive([mask.argmin() for mask in legal], value)[0] - starts
        assert all(mask[int(option)] for mask, option in zip(legal, chosen, strict=True))


END = ("low", "high")
EVERYTHING = Dict(a=Box(0, 3, (26, 25, 1), np.uint8), b=Tuple([Discrete(3, start=1), Box(5, 35, (2,), np.float64)]))
QUICK = settings(max_examples=40, suppress_health_check=list(HealthCheck))


def walk_the_way(algorithm, observation_space, action_space, *, export):
    if algorithm is ppo_continuous and not all(isinstance(leaf, Box) for leaf in leaves(action_space)):
        algorithm = ppo_hybrid
    loop = Loop(algorithm, observation_space, action_space)
    inputs = check_every_observed_value_counts(loop)
    if export:
        loop.head.weight.data *= 100
        inputs["obs"] = inputs["obs"].astype(np.float32)
        session = onnxruntime.InferenceSession(to_onnx(loop.agent, observation_space, {}))
        state = {"state": loop.agent.initial_state(len(inputs["obs"])).numpy()} if algorithm is ppo_recurrent else {}
        (actions,) = session.run(["action"], {x.name: (inputs | state)[x.name] for x in session.get_inputs()})
        np.testing.assert_allclose(actions, loop.act(inputs), rtol=1e-4, atol=1e-4 * np.abs(actions).max())
    check_actions(loop, np.random.default_rng(0))


ALGORITHMS = st.sampled_from([ppo_hybrid, ppo_continuous, ppo_recurrent])


@QUICK
@given(ALGORITHMS, OBSERVATIONS, ACTIONS)
def test_every_value_counts_and_exactly_the_legal_actions_can_be_reached(algorithm, observation_space, action_space):
    walk_the_way(algorithm, observation_space, action_space, export=False)


@settings(QUICK, max_examples=4)  # an export takes a second or two
@given(ALGORITHMS, OBSERVATIONS, ACTIONS)
@example(ppo_hybrid, EVERYTHING, Tuple([MultiBinary(2), Box(2, 9, (2,), np.int16), Box(0.1, 0.3, (), np.float64)]))
@example(ppo_recurrent, EVERYTHING, Dict(b=Discrete(3, start=-1), a=Box(-2000, 2000, (2,))))
def test_and_the_export_agrees(algorithm, observation_space, action_space):
    walk_the_way(algorithm, observation_space, action_space, export=True)
