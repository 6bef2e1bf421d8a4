import subprocess
import sys

from tests.helpers import ROOT


def test_a_program_written_against_release_0_1_still_runs():
    output = subprocess.check_output([sys.executable, ROOT / "tests/released/program.py"], text=True)
    assert output.endswith("The program has run.\n")
