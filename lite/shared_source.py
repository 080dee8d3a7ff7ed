"""Builds tierfed-lite from tierfed's own source, which is one folder up in a checkout and here in an sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedSource(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        home = here if (here / "src").is_dir() else here.parent
        place = "tierfed" if self.target_name == "wheel" else "src/tierfed"
        build_data["force_include"][str(home / "src" / "tierfed")] = place
