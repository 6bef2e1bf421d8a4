import contextlib
import copy
import select
from pathlib import Path

import mujoco
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import data_equivalence

import ppomux
from ppomux import envs
from ppomux.algos.ppo_continuous import Args
from ppomux.algos.support.launch import parse
from ppomux.envs import seats
from ppomux.envs.registry import robot_task
from ppomux.envs.robocup import binary, codec
from ppomux.envs.robocup.servers import official
from ppomux.envs.robocup.servers.fast.physics import physics_for
from ppomux.envs.robocup.tasks.walk import Walk
from ppomux.net.framing import frame
from tests.helpers import PRETRAINED, Client, stock_server, tampering_proxy, wait_for, watched_server


def test_fast_and_stock_server_agree_to_the_last_digit(fast_server):
    rng = np.random.default_rng(0)
    messages = codec.MotorEncoder(Walk.kp, Walk.kd)(Walk.nominal_pose + rng.normal(0, 0.15, (52, 23)))
    messages[0] = codec.beam(7, -2, 0.7) + messages[0]
    messages[20], messages[30] = b"(syn)", b"(lae1 20 30 15 2 1.5)(te1 -5 0 60 1 -2)"  # held, and partial, commands
    percepts = []
    with watched_server() as (port, _):
        for address in (f"127.0.0.1:{port}", fast_server):
            with contextlib.closing(Client(address)) as client:
                client.ask(codec.INIT)
                percepts.append(np.array([codec.parse_percept(client.ask(message)) for message in messages])[1:])
    last_digit = np.where(np.arange(59) < 7, 0.001, 0.01)
    assert (np.abs(percepts[0] - percepts[1]) <= 1.001 * last_digit).all()
    assert percepts[1][0, 4:6] == pytest.approx([-7, -2], abs=0.01) and np.ptp(percepts[1][:, 13:], axis=0).min() > 1


def test_official_servers_wait_idle_through_a_pause_of_any_length(monkeypatch):
    limits = []  # the stock loop drops an agent after this long, by default 5 s
    monkeypatch.setattr(official.SoccerSimServer, "_collect_actions", lambda *_, block, timeout: limits.append(timeout))
    object.__new__(official.PatientServer)._collect_actions(["an agent"], block=True)
    assert limits[0] > 1e6
    with envs.make("T1Stand-v0", 2, server="official", log_dir="logs") as env:
        env.reset(seed=0)
        env.send(np.zeros((2, 23)))
        for link in env._pool.links:  # the answer is there, and our own deadline passes while we do not look
            select.select([link.connection.sock], [], [])
            link.deadline = 0
        env.recv(2)
        *_, truncated, _ = env.step(np.zeros((2, 23)))
        assert not truncated.any() and env.faults == 0
        wait_for(lambda: all(psutil.Process(pid).status() == psutil.STATUS_SLEEPING for pid in env.server_pids))
    assert "joined the game" in Path("logs/server-1.log").read_text()
    assert [path.name for path in Path().iterdir()] == ["logs"]


def test_connecting_to_a_stock_server_that_has_only_just_started():
    with stock_server() as port:
        with envs.make("T1Stand-v0", 1, connect=f"127.0.0.1:{port}") as env:
            env.reset(seed=0)
            assert env.step(np.zeros((1, 23)))[1][0] > 1.9
        with pytest.raises(envs.ServerError, match="takes only one env"):
            envs.make("T1Stand-v0", 2, connect=f"127.0.0.1:{port}")


def seated(*messages, model=binary.PLAIN_MODEL):
    return b"".join(map(frame, [binary.greeting(2, model), *messages]))


BOTH, GAINS = seats.head(binary.STEP, [0, 1], 2), np.ones(46).tobytes()
ABUSE = {
    "garbage": frame(b"\xff\xfe(("),
    "NaN": frame(b"(he1 nan 0 10 1 0)"),
    "huge gain": frame(b"(he1 0 0 1e30 1 0)"),
    "binary NaN": seated(BOTH + binary.step(np.full((2, 23), np.nan), GAINS, {})),
    "no such seat": seated(seats.head(binary.STEP, [2], 2) + binary.step(np.ones((1, 23)), GAINS, {})),
    "short reset": seated(seats.head(binary.RESET, [0], 2) + bytes(400)),
    "too many seats": frame(binary.greeting(10**9, binary.PLAIN_MODEL)),
    "bad draft": seated(model='{"draft": {"rigid": []}}'),
    "fractional substeps": seated(model='{"draft": {"substeps": 2.0, "rigid": [], "collide": []}}'),
    "deep model": seated(model="[" * 50_000),
    "bad change": seated(BOTH + binary.step(np.ones((2, 23)), GAINS, {0: b'{"angles": [1]}'})),
    "oversized frame": b"\x7f\xff\xff\xff",
    "flood without reading": frame(b"(syn)") * 20_000,
}


@pytest.mark.parametrize("kind", ABUSE)
def test_a_bad_client_affects_nobody_else(kind, fast_server):
    (message,) = codec.MotorEncoder(Walk.kp, Walk.kd)(Walk.nominal_pose[None])
    calm, bystander, abuser = clients = [Client(fast_server) for _ in range(3)]
    expected = [calm.ask(text) for text in (codec.INIT, *[message] * 9)]
    got = [bystander.ask(text) for text in (codec.INIT, *[message] * 4)]
    abuser.ask(codec.INIT)
    abuser.ask(b"(lle4 30 0 7 7 0)")  # other gains, in the model that all share
    with contextlib.suppress(ConnectionError):
        abuser.sock.sendall(ABUSE[kind])
    got += [bystander.ask(message) for _ in range(5)]
    assert got == expected
    with contextlib.suppress(ConnectionError):
        abuser.file.read()  # returns, since the server has hung up
    for client in clients:
        client.close()


@pytest.mark.parametrize("env_id", ["T1Walk-v0", "T1Stand-v0"])
def test_binary_messages_give_the_percepts_of_the_text(env_id, fast_server):
    with (
        tampering_proxy(fast_server, frame) as proxy,
        envs.make(env_id, 3, connect=proxy) as text,
        envs.make(env_id, 3, connect=fast_server) as compact,
    ):
        assert [[link.seated for link in env._pool.links] for env in (text, compact)] == [[False] * 3, [True]]
        assert (text.reset(seed=0)[0] == compact.reset(seed=0)[0]).all()
        rng, endings = np.random.default_rng(0), 0
        for _ in range(100):
            actions = rng.normal(size=text.action_space.shape)
            got, expected = compact.step(actions), text.step(actions)
            assert data_equivalence(got, expected, exact=True)
            endings += got[2].sum()
    assert endings


@pytest.mark.parametrize("env_id", ["T1Walk-v0", "T1Stand-v0"])
def test_a_draft_starts_like_the_exact_robot_and_a_stored_start_repeats(env_id, fast_server):
    with (
        envs.make(env_id, 4, connect=fast_server, physics="draft") as draft,
        envs.make(env_id, 4, connect=fast_server) as exact,
    ):
        first, other, again = (draft.reset(seed=seed)[0] for seed in (0, 1, 0))
        exact.reset(seed=0)
        ours, theirs = (env._driver.exchange.percept([0, 1, 2, 3]) for env in (draft, exact))
    assert (first == again).all() and (env_id == "T1Walk-v0" or (first != other).any())
    assert ours.position == pytest.approx(theirs.position, abs=0.02) and (ours.values != theirs.values).any()
    assert ours.heading == pytest.approx(theirs.heading, abs=0.02)
    assert ours.angles[:, 11:] == pytest.approx(theirs.angles[:, 11:], abs=0.05)


@pytest.mark.parametrize("env_id", ["T1Walk-v0", "T1Kick-v0"])
def test_welding_keeps_the_robots_weight_where_it_is(env_id):
    task, matrices = robot_task(env_id), []
    for draft in (task.draft_physics, None):
        physics = physics_for(binary.model_text(draft, task.nominal_pose, task.has_ball))
        model, data, joints = physics.model, mujoco.MjData(physics.model), len(physics.moving)
        data.qpos[7 : 7 + joints] = task.nominal_pose[physics.moving]
        mujoco.mj_forward(model, data)
        mujoco.mj_fullM(model, matrix := np.zeros((model.nv, model.nv)), data.qM)
        torso_and_legs = np.r_[0:6, joints - 6 : joints + 6]
        matrices.append(matrix[np.ix_(torso_and_legs, torso_and_legs)])
    assert matrices[0] == pytest.approx(matrices[1], abs=1e-5)


@pytest.mark.parametrize("implicit", [False, True])
def test_a_draft_shows_a_motors_shaking_only_with_the_official_integrator(implicit):
    """A damping that is too strong for the official step makes the waist's speed overshoot and change sign."""
    flips = []
    for draft in (ppomux.Draft(substeps=4, implicit=implicit), None):
        model = copy.copy(physics_for(binary.model_text(draft, np.zeros(23), False)).model)
        data, speeds = mujoco.MjData(model), []
        model.actuator_biasprm[:, 1:3], data.qpos[2], data.qvel[6 + 10] = 0, 5, 0.1
        model.actuator_biasprm[10, 2] = -100
        for _ in range(4):
            mujoco.mj_step(model, data)
            speeds.append(data.qvel[6 + 10])
        flips.append(min(speeds) < -0.05)
    assert flips == [not implicit, True]


def test_light_robots_leave_the_trainer_a_core_until_they_outweigh_it(monkeypatch):
    monkeypatch.setattr("ppomux.envs.factory.usable_cores", lambda: 2)
    for count, options, servers in [(20, {}, 1), (40, {}, 2), (20, {"envs_per_server": 7}, 3)]:
        with envs.make("T1Walk-v0", count, physics="draft", **options) as env:
            assert len(env.server_pids) == servers


def test_the_pretrained_walk_keeps_its_speed_on_the_draft(fast_server):
    policy = ppomux.load(PRETRAINED / "t1_walk.pt")
    with envs.make("T1Walk-v0", connect=fast_server, physics="draft") as env:
        obs, _ = env.reset(seed=0, options={"command": (1, 0, 0), "max_episode_steps": 300})
        for _ in range(300):
            obs, *_, info = env.step(policy(obs))
    assert info["metric_forward"][0] == pytest.approx(1.02, abs=0.05)


def test_a_draft_is_refused_where_it_would_be_wrong(fast_server):
    class Waving(Walk):
        def targets(self, ids, actions):
            return super().targets(ids, actions) + np.eye(23)[2]

    class Plain(Walk):
        draft_physics = None

    class Twisted(Walk):
        def change_scene(self, ids, percept):
            return {env: ppomux.Change(angles=self.nominal_pose + np.eye(23)[2]) for env in ids}

    for task in (Waving, Plain, Twisted):
        envs.register_task(f"{task.__name__}-v0", task)
    with tampering_proxy(fast_server, frame) as text_only:
        for env_id, where, cause in [
            ("Waving-v0", {"connect": fast_server}, "moves a joint that its draft holds rigid"),
            ("Twisted-v0", {"connect": fast_server}, "moves a joint that the task's draft holds rigid"),
            ("Plain-v0", {}, "says what it can do without"),
            ("T1Walk-v0", {"connect": text_only}, "needs the fast server"),
            ("T1Walk-v0", {"server": "official"}, "needs the fast server"),
            ("Pendulum-v1", {}, "is for robot tasks"),
        ]:
            with pytest.raises(envs.PpomuxError, match=cause), envs.make(env_id, physics="draft", **where) as env:
                env.reset()
                for _ in range(2):
                    env.step(np.zeros((1, 12)))
    chosen = [parse(Args, flags.split()).physics for flags in ("", "--server official", "--env-id Waving-v0")]
    assert chosen == ["draft", "exact", "exact"]
