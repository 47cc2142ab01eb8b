"""Opens what `--draft-model` names, and checks that it can draft for the served model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from warmturn_server.errors import StartupError
from warmturn_server.generation.chat_model import ChatModel
from warmturn_server.kv_cache.allocation import load_model
from warmturn_server.models.compiled_model import Device, Layout
from warmturn_server.models.sources import ModelChoice, open_source
from warmturn_server.runtime.devices import GpuInfo
from warmturn_server.runtime.ort_model import OrtModel
from warmturn_server.startup import placement
from warmturn_server.text.tokenizer import Tokenizer


class DraftSource:
    """A draft model for the served one's device. It has that device's default precision, layout and cache type."""

    def __init__(
        self, choice: ModelChoice, data_dir: Path, served: ChatModel, device: Device, gpu: GpuInfo | None
    ) -> None:
        self._data_dir = data_dir
        with _naming_the_option():
            self._source = source = open_source(choice, data_dir)
            if source.export and source.export.graph.is_stepwise:
                raise StartupError("its graph must take several tokens at once, and this export does not")
            _check_vocabulary(Tokenizer.read(source.folder), source.shape.vocab_size, served)
            self.target = placement.choose_target(source, device, None, gpu)
            self._layout = placement.choose_layout(source, device, None)
            self._kv_type = placement.choose_kv_type(source, self.target, self._layout, None, gpu)
        self.name = source.name

    def load(self, threads: int, *, cuda_graphs: bool) -> OrtModel:
        """Compiles it if need be, and loads its weights. A GPU's results are not checked, as they change no reply."""
        with _naming_the_option():
            model = self._source.prepare(self.target, self._data_dir)
            cuda_graphs &= self._layout is Layout.PAGED
            return load_model(model, self._layout, self._kv_type, threads, cuda_graphs=cuda_graphs, shares_cores=True)


@contextmanager
def _naming_the_option() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        message = str(error).replace("--gguf-file", "--draft-gguf-file").replace("--revision", "--draft-revision")
        raise StartupError(f"--draft-model cannot be used: {message}") from error


def _check_vocabulary(own: Tokenizer, vocab_size: int, served: ChatModel) -> None:
    """Control tokens may differ, since models of one family give their spare ids to different ones."""
    if vocab_size < served.num_token_ids:
        raise StartupError(f"it has {vocab_size} tokens, and the served model {served.num_token_ids}")
    controls = own.control_spellings.keys() | served.tokenizer.control_spellings.keys()
    pairs = zip(own.vocabulary.token_bytes, served.tokenizer.vocabulary.token_bytes, strict=False)
    for token_id, (mine, theirs) in enumerate(pairs):
        if mine != theirs and token_id not in controls:
            raise StartupError(
                f"its vocabulary is not the served model's: token {token_id} is {mine!r} instead of {theirs!r}"
            )
