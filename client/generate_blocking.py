"""Prints the blocking client, which is the asyncio one without its `async` and `await`."""

from pathlib import Path
from tempfile import TemporaryDirectory

import unasync

_NAMES = {"AsyncClient": "Client", "AsyncSession": "Session", "AsyncTurn": "Turn", "asyncio": "time"}
_TEXTS = {"grpc.aio": "grpc", "Use it in one event loop.": "Threads may share it."}

package = Path(__file__).parent / "warmturn"
with TemporaryDirectory() as folder:
    unasync.unasync_files([str(package / "aio.py")], [unasync.Rule(str(package), folder, _NAMES)])
    source = Path(folder, "aio.py").read_text().partition("\n")[2]
for text, replacement in _TEXTS.items():
    source = source.replace(text, replacement)
print('"""The blocking client. Generated from aio.py by `make stubs`: do not edit."""', source, sep="\n", end="")
