"""The plugin's version, which `setup.py` reads too."""

VERSION = "0.3.0"
