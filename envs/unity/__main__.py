"""A bridge, as a vector env starts it. Its arguments are the `Settings` as JSON, a timeout and perhaps `survey`."""

import sys

import msgspec

from ppomux.envs.unity.bridge import Bridge
from ppomux.envs.unity.settings import Settings
from ppomux.net.process import inherited_listener

if __name__ == "__main__":
    settings = msgspec.json.decode(sys.argv[1], type=Settings)
    Bridge(settings, float(sys.argv[2]), survey="survey" in sys.argv[3:]).serve(inherited_listener())
