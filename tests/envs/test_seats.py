"""Many envs on one connection: separate ones, and those of a native vector env."""

import contextlib
import functools
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

import ppomux
from ppomux.envs.batches import merge_infos, row_of_info, take
from ppomux.envs.remote import wire
from ppomux.net.framing import frame
from ppomux.sb3 import SB3VecEnv
from tests.helpers import COUNTER, Client, served, tampering_proxy, time_out
from tests.toys import native

MODES = [mode.value for mode in AutoresetMode]


def histories(envs, rows):
    """Each env's first rows, whatever order they come in."""
    seen = [[] for _ in range(envs.num_envs)]
    envs.async_reset(seed=7)
    while min(map(len, seen)) < rows:
        obs, rewards, terminated, truncated, info = envs.recv()
        for row, env in enumerate(info["env_id"]):
            seen[env].append((take(obs, row), rewards[row], terminated[row], truncated[row], row_of_info(info, row)))
        envs.send((obs["m"][:, 0, 0], {"u": obs["p"] / 255}), info["env_id"])
    return [theirs[:rows] for theirs in seen]


@pytest.mark.parametrize("mode", MODES)
def test_a_native_env_gives_the_rows_of_separate_ones_in_every_autoreset_mode(mode):
    with ppomux.make("tests.toys:Ends-v0", 5) as separate:
        expected = histories(separate, 40)
    with ppomux.make("tests.toys:Modes-v0", 5, env_kwargs={"mode": mode}, envs_per_server=3) as envs:
        assert envs.coupled and data_equivalence(histories(envs, 40), expected, exact=True)
    assert sum(row[2] for rows in expected for row in rows) > 10


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_step_on_a_native_env_is_that_envs_own(mode):
    reference = native(3, mode)
    with ppomux.make("tests.toys:Modes-v0", 3, env_kwargs={"mode": mode}, envs_per_server=3) as envs:
        assert envs.metadata["autoreset_mode"] == reference.metadata["autoreset_mode"]
        assert data_equivalence(envs.reset(seed=1)[0], reference.reset(seed=1)[0])
        for _ in range(30):
            actions = reference.action_space.sample()
            got, expected = envs.step(actions), reference.step(actions)
            assert data_equivalence(got[:4], expected[:4], exact=True) and got[4].keys() == expected[4].keys()
            assert data_equivalence(*(list(info.get("final_obs", ())) for info in (got[4], expected[4])), exact=True)


def test_stable_baselines_takes_a_native_env_only_if_that_resets_in_the_same_step():
    for mode, outcome in [
        ("SameStep", contextlib.nullcontext()),
        ("NextStep", pytest.raises(ppomux.PpomuxError, match="cannot express")),
    ]:
        made = ppomux.make("tests.toys:Poles-v0", 4, env_kwargs={"mode": mode}, envs_per_server=4)
        with contextlib.closing(SB3VecEnv(made)) as envs, outcome:
            envs.seed(0)
            envs.reset()
            assert sum(envs.step(np.array([0, 1, 0, 1]))[2].sum() for _ in range(30)) >= 8


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        ("ppo_hybrid", {"env_id": "CartPole-v1", "server": "native"}),
        ("ppo_recurrent", {"env_id": "tests.toys:Poles-v0", "env_kwargs": {"mode": "SameStep"}}),
        ("ppo_continuous", {"env_id": "envpool:Pendulum-v1"}),
    ],
)
def test_native_envs_train_resume_and_evaluate(algorithm, flags, request):
    if "envpool" in flags["env_id"]:
        pytest.importorskip("envpool")
    small = {"num_envs": 3, "num_steps": 32, "hidden": 8, "update_epochs": 1, "eval_episodes": 3, "cpus": 1}
    small["animate"] = False
    first = ppomux.train(algorithm=algorithm, total_timesteps=192, run_dir="run", **small, **flags)
    assert ppomux.train(resume="run", total_timesteps=288).step == 288 and first.eval_return is not None
    evaluate = functools.partial(request.getfixturevalue("ppomux"), "eval run --episodes 3 --num-envs 2 --csv e.csv")
    assert evaluate() == evaluate() and ppomux.load("run")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--env-id Pendulum-v1 --server native", "has none"),
        ("--env-id CartPole-v1 --server native --wrappers ClipReward(0,1)", "--wrappers is for ordinary"),
        ("--env-id CartPole-v1 --server native --action-repeat 2", "--action-repeat is for envs that step apart"),
        ("--env-id T1Stand-v0 --server native", "not for a robot task"),
    ],
)
def test_what_a_native_env_cannot_do_is_refused(flags, cause, refusal):
    assert cause in refusal(f"train-hybrid {flags}")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize(("env_id", "server"), [("CartPole-v1", "native"), ("T1Stand-v0", "fast")])
def test_a_fault_cuts_all_the_seats_of_its_server_and_no_others(env_id, server, number):
    with ppomux.make(env_id, 40, server=server, envs_per_server=20) as envs:
        envs.reset(seed=0)
        actions = np.zeros(envs.action_space.shape, envs.action_space.dtype)
        os.kill(envs.server_pids[1], number)
        time_out(envs, [20], when=lambda: number == signal.SIGSTOP)
        assert envs.step(actions)[4]["fault"].tolist() == [False] * 20 + [True] * 20
        assert (envs.step(actions)[1] > 0).tolist() == [True] * 20 + [False] * 20
        assert (envs.step(actions)[1] > 0).all() and envs.faults == 20


def test_nan_in_one_seat_spares_the_others():
    kwargs = {"length": 9, "by_seed": {"1": {"trouble": "nan", "at": 2, "once": "once"}}}
    with ppomux.make(COUNTER, 3, env_kwargs=kwargs, envs_per_server=3) as envs:
        envs.reset(seed=0)
        pids, steps = envs.server_pids, [envs.step(np.zeros((3, 1))) for _ in range(4)]
        assert [step[0][:, 0].tolist() for step in steps] == [[1, 1, 1], [2, 1, 2], [3, 0, 3], [4, 1, 4]]
        assert steps[1][4]["fault"].tolist() == [False, True, False] and (envs.faults, envs.server_pids) == (1, pids)


def test_a_slow_seat_holds_back_none_before_it_and_each_of_those_renews_the_deadline():
    with ppomux.make(COUNTER, 3, envs_per_server=3) as envs:
        envs.set_attr("pause", 0.01)
        envs.set_attr("gate", [None, None, "open"])
        envs.async_reset()
        (link,), first_deadline = envs._pool.links, envs._pool.links[0].deadline
        assert envs.recv(2)[4]["env_id"].tolist() == [0, 1] and link.deadline >= first_deadline + 0.02
        Path("open").touch()
        assert envs.recv()[4]["env_id"].tolist() == [2]


def test_a_server_without_seats_gets_a_connection_per_env_and_time_to_answer_each():
    with (
        served("--env-id", "tests.toys:Ends-v0") as address,
        tampering_proxy(address, frame) as plain,
        ppomux.make("Ends-v0", 3, connect=plain) as apart,
        ppomux.make("Ends-v0", 3, connect=f"{address},{address}") as seated,
    ):
        assert [[len(link.envs) for link in envs._pool.links] for envs in (apart, seated)] == [[1, 1, 1], [2, 1]]
        assert data_equivalence(histories(apart, 20), histories(seated, 20), exact=True)
        pool, (late, *others) = apart._pool, apart._pool.links
        late.deadline, now = 100, 100 + late.patience / 2
        for heard_at, queued in [(100, True), (100 - late.patience, False)]:
            for other in others:
                other.heard_at = heard_at
            assert pool._in_a_queue(late, now) == queued


def test_large_observations_come_in_parts():
    with ppomux.make("tests.toys:Valve-v0", 5, env_kwargs={"shape": (3000, 5000)}, envs_per_server=5) as envs:
        assert len({picture[0].tobytes() for picture in envs.reset(seed=0)[0]}) == 5 and not envs.faults


@pytest.mark.parametrize("wishes", [b'{"seats": 5000}', b'{"seats": 0}', b'{"seats": "2"}', b"[]"])
def test_bad_wishes_are_refused(wishes, counter_server):
    with contextlib.closing(Client(counter_server)) as client:
        assert client.ask(wire.GREETINGS[2] + wishes).startswith(wire.REFUSAL)


@pytest.fixture(scope="module")
def counter_server():
    with served("--env-id", COUNTER) as address:
        yield address


def test_infos_that_differ_in_kind_or_shape_are_merged_without_loss():
    parts = [([0], {"a": np.array([1]), "b": np.ones((1, 2))}), ([2], {"a": np.array([0.5]), "b": np.ones((1, 3))})]
    info = merge_infos(parts, 3)
    assert info["a"].tolist() == [1, 0, 0.5] and info["_b"].tolist() == [True, False, True]
    assert [np.size(row) for row in info["b"][::2]] == [2, 3] and info["b"][1] is None
