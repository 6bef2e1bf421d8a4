"""Unity-v0, against the stand-in game."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import pytest

import ppomux as package
from ppomux.algos import ppo_continuous, ppo_recurrent
from ppomux.algos.support.curves import read_curves
from ppomux.algos.support.episodes import Episodes
from ppomux.envs.opposed import Opponent
from ppomux.envs.recipe import Recipe
from ppomux.sb3 import SB3VecEnv
from tests.helpers import SMALL, alive, free_port, running, time_out, wait_for
from tests.unity.game import ECHO


class Shouts(package.SideChannel):
    channel_id = str(ECHO)

    def __init__(self):
        super().__init__()
        self.send(b"hello")

    def receive(self, payload):
        self.record("heard", payload == b"HELLO")


def make(game, count, args, **options):
    return package.make("Unity-v0", count, env_kwargs={"path": game, "args": args}, **options)


def games_of(envs):
    return [child for pid in envs.server_pids for child in psutil.Process(pid).children()]


def rollouts(envs, count, steps, lockstep=False):
    """As the trainer collects them. Each valid row is checked against the game's own ledger."""
    spaces = envs.single_observation_space, envs.single_action_space
    agent = ppo_continuous.Agent(*spaces, envs.description, ppo_continuous.Args(hidden=(8,)))
    rollout = ppo_continuous.Rollout(steps, agent, *envs.reset(seed=0))
    for _ in range(count):
        ppo_continuous.collect(envs, agent, rollout, Episodes(envs.num_envs), lockstep)
        before, after = rollout.obs[:-1, :, -5:][rollout.valid], rollout.obs[1:, :, -5:][rollout.valid]
        np.testing.assert_array_equal(after[:, :3] - before[:, :3], np.tile([0, 0, 1], (len(after), 1)))
        np.testing.assert_allclose(after[:, 3], rollout.actions[rollout.valid].clip(-1, 1).sum(1), atol=1e-5)
        np.testing.assert_allclose(after[:, 4], rollout.rewards[rollout.valid], atol=1e-6)
        yield rollout


@pytest.mark.parametrize(("count", "lockstep"), [(10, False), (5, True), (3, False)])
def test_awkward_agents_give_every_transition_once_and_nothing_else(game, count, lockstep):
    with make(game, count, "--agents 5 --awkward --ledger --short 9 --actions continuous") as envs:
        assert len(games := games_of(envs)) == -(-count // 5)
        steps = {}  # by env, agent and episode
        for rollout in rollouts(envs, 12, 16, lockstep):
            for row, env in np.argwhere(rollout.valid):
                agent, episode, step = rollout.obs[row, env, -5:-2]
                steps.setdefault((env, agent, episode), []).append(step)
        assert len(steps) > 5 * count and all(theirs == list(range(len(theirs))) for theirs in steps.values())
        assert not envs.faults
    assert not any(map(alive, games))


def test_a_memory_is_wiped_only_at_an_episodes_start(game):
    with make(game, 4, "--agents 4 --awkward --ledger --short 9 --actions continuous") as envs:
        spaces, args = (envs.single_observation_space, envs.single_action_space), ppo_recurrent.Args(hidden=(8,))
        agent = ppo_recurrent.Agent(*spaces, envs.description, args)
        rollout = ppo_recurrent.Rollout(8, agent, *envs.reset(seed=0))
        for _ in range(12):
            ppo_recurrent.collect(envs, agent, rollout, Episodes(4), lockstep=False)
            first = rollout.inputs["obs"][:-1, :, -3][rollout.valid] == 0
            assert (~rollout.inputs["state"][:-1][rollout.valid].any(1) == first).all()
            batch = ppo_recurrent.prepare(agent, rollout, args)
            assert (~batch["critic_state"].any(1) == ~batch["state"].any(1)).all()


@pytest.mark.parametrize("face", ["step", "sb3"])
def test_stepping_together_works_for_one_decision_period_and_is_refused_for_several(game, face):
    def ledgers(envs):
        stepper = SB3VecEnv(envs) if face == "sb3" else envs
        first = stepper.reset()
        yield (first if face == "sb3" else first[0])[-1]
        for _ in range(40):
            obs, *_, info = stepper.step(np.zeros((4, 4), np.float32))
            assert "fault" not in (info[0] if face == "sb3" else info)
            yield obs[-1]

    with make(game, 4, "--agents 4 --ledger --short 6 --actions continuous") as envs:
        episode, step = np.array(list(ledgers(envs)))[..., 1:3].T
        assert ((np.diff(step) == 1) | ((np.diff(episode) == 1) & (step[:, 1:] == 0))).all() and episode.max() > 4
    awkward = make(game, 4, "--agents 4 --awkward --ledger --actions continuous")
    with awkward, pytest.raises(package.PpomuxError, match="cannot express this game"):
        list(ledgers(awkward))


def test_holding_an_agent_back_is_an_error_and_no_deadlock(game):
    with make(game, 2, "--agents 2 --actions continuous") as envs:
        envs.reset()
        envs.send(np.zeros((1, 4)), [0])
        assert not envs.wait()
        with pytest.raises(package.PpomuxError, match="has been given no action"):
            envs.recv()
        envs.send(np.zeros((1, 4)), [1])
        assert envs.recv(2)[4]["env_id"].tolist() == [0, 1]


@pytest.mark.parametrize("how", ["crash", "freeze"])
def test_a_game_that_fails_is_restarted(game, how):
    with make(game, 3, f"--agents 3 --ledger --actions continuous --fail {how}") as envs:
        (first,), collected = games_of(envs), rollouts(envs, 3, 16)
        next(collected)
        Path("fail").touch()
        time_out(envs, range(3), when=lambda: how == "freeze" and not Path("fail").exists())
        assert [rollout.valid.sum() > 30 for rollout in collected] == [True, True]
        assert envs.faults == 3 and len(games_of(envs)) == 1 and not alive(first)


def test_the_editor_is_waited_for_on_loopback(game):
    port = free_port()
    flags = f"train-hybrid --env-id Unity-v0 --env-kwargs port={port} {SMALL} --total-timesteps 64"
    with running([sys.executable, "-m", "ppomux", *flags.split()]) as trainer:

        def listeners():
            children = psutil.Process(trainer.pid).children()
            return [c.laddr.ip for child in children for c in child.net_connections() if c.laddr.port == port]

        assert {address.removeprefix("::ffff:") for address in wait_for(listeners)} == {"127.0.0.1"}
        with running([game, "--mlagents-port", port, "--agents", 2]):
            assert "press Play" in trainer.stdout.read() and trainer.wait() == 0


def test_side_channels_objectives_and_a_late_behaviour(game):
    arguments = {"path": game, "args": "--agents 2 --short 4 --bystanders 3", "behavior": "Bystander"}
    arguments |= {"time_scale": 7, "parameters": {"gravity": 2.5}, "side_channels": f"{__name__}:Shouts"}
    flags = {"num_envs": 2, "num_steps": 32, "total_timesteps": 64, "hidden": (8,), "spread_result": True}
    flags |= {"eval_interval": 0, "animate": False}
    result = package.train(algorithm="ppo_hybrid", env_id="Unity-v0", env_kwargs=arguments, **flags)
    last = {tag: points[-1].value for tag, points in read_curves(result.folder).items()}
    assert (last["stats/time_scale"], last["stats/gravity"], last["stats/heard"]) == (7, 2.5, 1)
    assert 4 <= last["stats/Arena/Steps"] <= 7
    assert {"objectives/reach/win_rate", "objectives/shoot/win_rate"} <= set(last)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("path=Gmae.x86_64", "there is no game at"),
        ("path=notes.txt", "chmod +x"),
        ("path=game pth=3", "unknown field pth"),
        ("path=game args=--version=2.0.0", "version 2.0.0"),
        ("path=game args=--agents=1 behavior=Arean", "Arean: it has Arena"),
        ("path=game args=--bystanders=3", "Arena, Bystander: choose"),
        ("path=game time_scale=0.5", "time_scale"),
        ("path=game args=--local --step-timeout 0.5", "Behavior Type is Default, with a DecisionRequester"),
        ("path=game side_channels=os:getcwd", "not a subclass"),
    ],
)
def test_mistakes_get_one_line(game, refusal, arguments, cause):
    game.rename("game")
    Path("notes.txt").touch()
    assert cause in refusal(f"train-hybrid --env-id Unity-v0 --env-kwargs {arguments}")


def test_the_games_own_log_explains_why_it_ended(game):
    with pytest.raises(package.ServerError, match=r"(?s)Failed to initialize the graphics.*ended with status"):
        package.make("Unity-v0", env_kwargs={"path": game, "args": "--headless-host", "graphics": True})


@pytest.mark.parametrize(
    ("args", "graphics"),
    [
        ("--camera png --fragile-camera", True),
        ("--camera png", True),
        ("--grid Cells --headless-host", False),
        ("--grid GridSensor --empty-grid --headless-host", False),
    ],
)
def test_graphics_are_turned_on_for_a_camera_alone_and_in_a_small_window(game, args, graphics):
    with make(game, 1, f"--agents 1 {args}") as envs:
        envs.reset()
        assert ("-nographics" not in games_of(envs)[0].cmdline()) == graphics
        assert np.ravel(envs.step(envs.action_space.sample())[4]["stat_last_window_width"][0]) == 84


def test_a_game_that_can_copy_its_area_is_asked_for_enough_of_them(game):
    with make(game, 6, "--agents 2 --replicator --ledger --actions continuous", envs_per_server=6) as envs:
        assert len(games_of(envs)) == 1 and next(rollouts(envs, 1, 8)).valid.any(0).all()


def test_a_game_is_not_served(refusal):
    assert "only a vector env" in refusal("serve --env-id Unity-v0 --port 0")


@pytest.mark.parametrize(
    ("command", "args"),
    [("train-hybrid", "--camera=png"), ("train", "--actions=continuous"), ("train-recurrent", "--actions=discrete")],
)
def test_the_export_for_unity_acts_like_the_policy(game, ppomux, command, args):
    game.rename("game")
    arguments = f'{{"path":"game","args":["{args}","--agents=2","--short=5"]}}'
    ppomux(f"{command} --env-id Unity-v0 --env-kwargs {arguments} {SMALL} --total-timesteps 64 --run-dir run")
    assert "3 episodes" in ppomux("eval run --episodes 3 --num-envs 2 --env-kwargs path=game")
    assert "ML-Agents 3.0 or later" in ppomux("export run --unity --out model.onnx")
    model, policy = onnxruntime.InferenceSession("model.onnx"), package.load("run")
    names, inputs = [output.name for output in model.get_outputs()], [given.name for given in model.get_inputs()]
    memory = None
    with make("game", 2, f"{args} --agents 2") as envs:
        obs, info = envs.reset()
        for _ in range(4):
            sensors = [part / 255 if part.dtype == np.uint8 else part for part in obs]
            sensors += [np.eye(2)[info["objective"]], np.zeros((2, 3))]
            feed = {f"obs_{number}": sensor for number, sensor in enumerate(sensors)}
            feed |= {"action_masks": info["action_mask"]} if "action_mask" in info else {}
            if "recurrent_in" in inputs:
                feed["recurrent_in"] = np.zeros((2, 1, model.get_inputs()[-1].shape[2])) if memory is None else memory
            assert list(feed) == inputs
            got = dict(zip(names, model.run(None, {k: v.astype(np.float32) for k, v in feed.items()}), strict=True))
            memory, actions = got.get("recurrent_out"), policy(obs, info)
            assert got["version_number"] == 3 and got["memory_size"] == (0 if memory is None else memory.shape[2])
            for kind, values in actions.items() if isinstance(actions, dict) else [(args.partition("=")[2], actions)]:
                np.testing.assert_allclose(got[f"{kind}_actions"], values, atol=1e-5)
                np.testing.assert_array_equal(got[f"deterministic_{kind}_actions"], got[f"{kind}_actions"])
                assert got[f"{kind}_action_output_shape"].tolist() in ([values.shape[1]], [[2, 3, 3]])
            obs, _, _, _, info = envs.step(actions)


def test_two_teams_change_sides_and_only_one_learns(game):
    recipe = Recipe(
        "Unity-v0", env_kwargs=(f"path={game}", "args=--agents 4 --duels --ledger --short 5 --actions continuous")
    )
    theirs = []

    def opponent(observations, info):
        theirs.extend(map(tuple, observations[-1][:, :2]))
        return np.zeros((len(info["env_id"]), 4))

    with recipe.make(2, opposed=True) as envs:
        envs.choose = lambda: Opponent("still", {0: opponent})
        observations, _ = envs.reset(seed=[0, 1])
        ours, scores = set(), []
        while len(scores) < 12:
            envs.send(np.zeros((len(envs.idle), 4)), envs.idle)
            observations, rewards, terminated, _, _ = envs.recv(2)
            ours |= set(map(tuple, observations[-1][:, :2]))  # the ledger's agent and episode
            scores += (rewards[terminated] > 0).tolist()
        assert envs.num_envs == 2 and [score for _, score in envs.results] == scores and 0 < sum(scores) < 12
    assert {agent for agent, _ in ours} == {0, 1, 2, 3} and ours.isdisjoint(theirs)
    assert all((agent // 2 * 2 + 1 - agent % 2, episode) not in ours for agent, episode in ours)
