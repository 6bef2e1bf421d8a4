"""A server makes the very env that its caller would make, and treats it as the caller would."""

import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import ppomux as package
from ppomux.algos.support.curves import read_curves
from ppomux.envs.batches import difference
from tests.helpers import COUNTER, ENVIRONMENT, PPOMUX, SMALL, served
from tests.toys import Counter

TOY = {"num_envs": 2, "num_steps": 16, "hidden": 8, "eval_interval": 0, "total_timesteps": 32}
SCRIPT = """
import gymnasium as gym, ppomux
from tests.toys import Counter

class Generous(Counter):
    def __init__(self, pay=7):
        super().__init__(pay=pay)

gym.register("Pendulum-v1", Generous, kwargs={"pay": 5})  # in place of Gymnasium's own
for env_id in ("Pendulum-v1", Generous):
    with ppomux.make(env_id) as envs:
        envs.reset()
        print(envs.step([[0.0]])[1][0])
"""


def test_a_scripts_own_registration_or_class_reaches_its_servers():
    Path("script.py").write_text(SCRIPT)
    assert subprocess.check_output([sys.executable, "script.py"], env=ENVIRONMENT, text=True).split() == ["5.0", "7.0"]


def test_a_class_trains_and_its_run_opens_again(ppomux):
    assert package.train(env_id=Counter, run_dir="run", **TOY).train_return == 3
    assert "mean return    3" in ppomux("eval run --episodes 1")


def test_a_server_that_was_started_by_hand_never_gets_the_callers_code():
    gym.register("Trap-v0", lambda: Path("ran").touch() or Counter())
    with served("--env-id", COUNTER) as address, pytest.raises(package.PpomuxError, match="serves Counter-v0"):
        package.make("Trap-v0", connect=address)
    assert not Path("ran").exists()


def test_arguments_may_be_larger_than_a_command_line():
    with package.make("tests.oddities:Parrot-v0", env_kwargs={"map": "#" * 300_000}) as envs:
        assert len(envs.get_attr("arguments")[0]["map"]) == 300_000


def test_a_repeated_action_is_not_shared_with_an_env_that_changes_it():
    with package.make("tests.oddities:Amplifier-v0", action_repeat=3) as envs:
        envs.reset()
        assert envs.step(np.full((1, 1), 0.5))[1][0] == 15


def test_an_env_with_training_progress_is_told_it_in_training_after_a_resume_and_in_evaluations(ppomux):
    flags = TOY | {"env_id": "tests.oddities:Pupil-v0", "eval_interval": 1000, "eval_episodes": 1}
    assert package.train(**flags | {"total_timesteps": 64}, run_dir="run").eval_return == 5
    package.train(resume="run", total_timesteps=128)
    assert [point.value for point in read_curves(Path("run"))["charts/reward_per_step"]] == [0, 0.5, 0.5, 0.75]
    assert "mean return    5" in ppomux("eval run --episodes 1")


def test_a_robot_task_is_the_training_task_unless_told_otherwise(fast_server):
    def commands(env, seed):
        env.reset(seed=seed)
        return np.ravel([env.step(np.zeros(env.action_space.shape))[0] for _ in range(30)]).tolist()

    with package.make("T1Walk-v0", connect=fast_server) as envs, gym.make("T1Walk-v0", connect=fast_server) as env:
        untold = [commands(env, seed) for seed in range(6)]
        for progress in (0.999, 1):  # only training practises the fastest commands
            envs.set_progress(progress)
            assert ([commands(envs, seed) for seed in range(6)] == untold) == (progress < 1)


def test_a_dict_with_whole_numbers_as_keys_trains_and_loads():
    policy = package.load(package.train(env_id="tests.oddities:Numbered-v0", **TOY).folder)
    assert policy({2: [0.5], 10: [0.25]}).shape == (1,)


def test_an_envs_own_env_id_in_its_info_is_left_alone():
    result = package.train(env_id="tests.oddities:Base-v0", env_kwargs={"info": {"env_id": 7}}, **TOY)
    assert result.train_return == 5 and package.load(result.folder)([0, 0], {"env_id": 7}).shape == (1,)


def test_spaces_that_print_alike_are_told_apart():
    first, second = difference(*(gym.spaces.Box(-2, np.linspace(1, top, 30, dtype=np.float32)) for top in (2, 3)))
    assert "high[1] is 1.03" in first and "high[1] is 1.06" in second


def test_an_observation_that_is_too_large_is_named():
    with pytest.raises(package.PpomuxError, match=r"observation.* MiB"):
        package.make("tests.toys:Valve-v0", env_kwargs={"shape": [68_000_000]})


def test_a_robots_spec_can_be_saved():
    assert gym.envs.registration.EnvSpec.from_json(gym.spec("T1Stand-v0").to_json()) == gym.spec("T1Stand-v0")


def test_an_accent_is_printed_in_an_ascii_locale():
    environment = ENVIRONMENT | {"PYTHONIOENCODING": "ascii"}
    flags = f"train --env-id {COUNTER} {SMALL} --total-timesteps 32 --run-dir café".split()
    assert b"caf\\xe9" in subprocess.check_output([*PPOMUX, *flags], env=environment) and "café" in os.listdir()
