"""The settings of `compare`."""

from twogrpo.config.training import TrainConfig


class CompareConfig(TrainConfig):
    """Train several methods over several seeds, and tabulate them. The same command again continues."""
