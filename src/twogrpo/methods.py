"""The names of methods, and the settings that they stand for."""

import re
from collections.abc import Mapping
from typing import Any

PATTERN = r"fast|([2-9]|[1-9][0-9]+)(\+rs)?"
PLAIN: dict[str, Any] = {"group_size": 2, "resample": False, "zero_baseline": False, "passes": 1}


def is_method(name: str) -> bool:
    return bool(re.fullmatch(PATTERN, name))


def method_settings(name: str) -> dict[str, Any]:
    if name == "fast":
        return PLAIN | {"zero_baseline": True, "passes": 2}
    return PLAIN | {"group_size": int(name.removesuffix("+rs")), "resample": name.endswith("+rs")}


def method_of(settings: Mapping[str, Any]) -> str:
    return "fast" if settings.get("zero_baseline") else f"{settings['group_size']}{'+rs' * settings['resample']}"


def method_title(name: str) -> str:
    settings = method_settings(name)
    return f"{'fast ' * settings['zero_baseline']}{settings['group_size']}-GRPO{'+RS' * settings['resample']}"


def run_title(settings: Mapping[str, Any]) -> str:
    """Also for settings that no method's name stands for."""
    if "group_size" not in settings:
        return "DPO"
    name, passes = method_of(settings), settings.get("passes", 1)
    title = method_title(name)
    if settings.get("objective") == "dpo":
        title = title.replace("2-GRPO", "online DPO")
    return title if passes == method_settings(name)["passes"] else f"{title} with {passes} pass{'es' * (passes > 1)}"
