"""Every setting, once. Flags, recipe keys and Python keywords all come from these classes."""

from twogrpo.config.analyze import AnalyzeConfig
from twogrpo.config.base import Settings
from twogrpo.config.compare import CompareConfig
from twogrpo.config.data import DataConfig
from twogrpo.config.report import ReportConfig
from twogrpo.config.rewards import GradeConfig
from twogrpo.config.sampling import EvalConfig
from twogrpo.config.training import DpoConfig, ExportConfig, RunConfig, TrainConfig

__all__ = [
    "AnalyzeConfig",
    "CompareConfig",
    "DataConfig",
    "DpoConfig",
    "EvalConfig",
    "ExportConfig",
    "GradeConfig",
    "ReportConfig",
    "RunConfig",
    "Settings",
    "TrainConfig",
]
