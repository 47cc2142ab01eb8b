"""Compiles the CPU operators when the package is built."""

import runpy
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

OPERATOR = "warmturn_server/runtime/cpu/kernels"


class OperatorHook(BuildHookInterface):  # type: ignore[type-arg]
    """Adds the C library to a wheel, or builds it in place for an editable install."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sources = Path(self.root, "server", OPERATOR)
        # Loaded by path, because the package's dependencies are not installed at build time.
        builder = runpy.run_path(str(sources / "build.py"))
        self._scratch = TemporaryDirectory()
        in_place = version == "editable"
        try:
            library = builder["build"](sources if in_place else Path(self._scratch.name))
        except builder["BuildError"] as error:
            self.app.display_warning(
                f"Built without the CPU operator, so the server will use --kv-cache dense: {error}"
            )
            return
        if not in_place:
            build_data["force_include"][str(library)] = f"{OPERATOR}/{library.name}"
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
