"""Tries training across hosts, in two network namespaces joined by a virtual cable. Needs root and iproute2.

First torchrun trains on both. Then one trains against simulators on the other, and the cable is cut for a while.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ppomux.algos.support.curves import read_curves

HOSTS = {f"ppomux-{os.getpid()}-{letter}": f"10.231.0.{number}" for number, letter in enumerate("ab", start=1)}
(FIRST, FIRST_IP), (SECOND, SECOND_IP) = HOSTS.items()
TRAIN = "-m ppomux.algos.ppo_continuous --num-envs 4 --num-steps 64 --total-timesteps 3072 --eval-interval 0"
CUT_SECONDS = 12


def ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True)


@contextlib.contextmanager
def python_on(host: str, line: str, folder: Path) -> Iterator[subprocess.Popen]:
    """Run Python in a namespace. Each host has a working directory of its own, as it would have a disk."""
    (folder / host).mkdir(exist_ok=True)
    command = ["ip", "netns", "exec", host, sys.executable, *line.split()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=folder / host, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def two_nodes(folder: Path) -> bool:
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr {FIRST_IP} --master-port 29500 --node-rank"
    with (
        python_on(FIRST, f"{torchrun} 0 {TRAIN} --run-dir nodes", folder) as first,
        python_on(SECOND, f"{torchrun} 1 {TRAIN} --run-dir nodes", folder) as second,
    ):
        statuses = [first.wait(300), second.wait(300)]
    steps = [point.step for point in read_curves(folder / FIRST / "nodes").get("charts/SPS", [])]
    written = list((folder / SECOND).iterdir())
    print(f"Two nodes: statuses {statuses}, updates at steps {steps}, files on the second node: {len(written)}")
    return statuses == [0, 0] and steps[-1:] == [3072] and not written


def cut_link(folder: Path) -> bool:
    run = folder / FIRST / "cut"
    with (
        python_on(SECOND, f"-m ppomux serve --host {SECOND_IP} --port 3100", folder),
        python_on(FIRST, f"{TRAIN} --connect {SECOND_IP}:3100 --step-timeout 3 --run-dir cut", folder) as trainer,
    ):
        while trainer.poll() is None and "charts/SPS" not in read_curves(run):
            time.sleep(0.1)
        ip(f"-n {SECOND} link set cable down")
        time.sleep(CUT_SECONDS)
        ip(f"-n {SECOND} link set cable up")
        status = trainer.wait(300)
    last = read_curves(run)["faults/total"][-1]
    print(f"Link cut for {CUT_SECONDS} s: status {status} at step {last.step}, after {last.value:.0f} faults")
    return status == 0 and last.step == 3072 and last.value > 0


def main() -> None:
    if os.geteuid():
        sys.exit("error: making network namespaces needs root")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as exits:
        for host in HOSTS:
            ip(f"netns add {host}")
            exits.callback(ip, f"netns delete {host}")
        ip(f"-n {FIRST} link add cable type veth peer name cable netns {SECOND}")
        for host, address in HOSTS.items():
            for line in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {host} {line}")
        if not all([two_nodes(Path(scratch)), cut_link(Path(scratch))]):
            sys.exit("FAIL")


if __name__ == "__main__":
    main()
