"""Runs a draft head, which is small and takes the served model's hidden states from the host."""

from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from warmturn_server.models.compiled_model import Device
from warmturn_server.runtime.batch import Inputs, ScheduledTokens, SequenceCache
from warmturn_server.runtime.cuda.backend import METADATA_INPUT
from warmturn_server.runtime.cuda.step_inputs import StepInputs
from warmturn_server.runtime.layer_group import LayerGroup
from warmturn_server.runtime.ort_model import OrtModel
from warmturn_server.runtime.paged import PagedRunner
from warmturn_server.runtime.pools import Pools
from warmturn_server.runtime.prompt import Prompt


class HeadRunner(PagedRunner):
    """Runs a head that has a cache of its own. On a GPU too, a run returns only when it is done."""

    def __init__(self, ort_model: OrtModel, kv_bytes: int, served: PagedRunner, pools: Pools | None = None) -> None:
        super().__init__(ort_model, kv_bytes, LayerGroup(), pools)
        self.served, self._step_inputs = served, StepInputs(ort_model, 1, 1, self.max_length)

    def _inputs(self, batch: Sequence[ScheduledTokens], table_width: int = 0) -> tuple[Inputs, list[slice]]:
        (inputs, spans), shapes = self._paged_inputs(batch), self._ort_model.input_shapes
        states = [item.hidden_states for item in batch if item.hidden_states is not None]
        made_up = len(inputs["input_ids"]), shapes["served_states"][1]
        inputs["served_states"] = np.concatenate(states) if states else np.zeros(made_up, np.float32)
        if self._ort_model.device is Device.CUDA:
            counts = np.diff(inputs["cumulative_sequence_length"])
            longest = (counts + inputs["past_seqlens"]).max()
            inputs[METADATA_INPUT] = np.array([counts.max(), longest, longest], np.int32)
            inputs = self._step_inputs.translate(inputs, None)
        return {name: values for name, values in inputs.items() if name in shapes}, spans

    def _paged_inputs(self, batch: Sequence[ScheduledTokens]) -> tuple[Inputs, list[slice]]:
        return super()._inputs(batch)


class AssistantRunner(HeadRunner):
    """Runs a head that attends over the served model's caches. Its token takes the place of a cache's last."""

    def __init__(self, ort_model: OrtModel, served: PagedRunner) -> None:
        super().__init__(ort_model, served.capacity * ort_model.main_bytes_per_token, served, served.pools)

    def _paged_inputs(self, batch: Sequence[ScheduledTokens]) -> tuple[Inputs, list[slice]]:
        earlier = [SequenceCache(Prompt(), item.cache.blocks, max(0, item.cache.length - 1)) for item in batch]
        inputs, spans = super()._paged_inputs(
            [item._replace(cache=own) for item, own in zip(batch, earlier, strict=True)]
        )
        width = inputs["block_table"].shape[1]
        return inputs | self.served.group.inputs_to_read([item.cache for item in batch], width), spans

    def _new_binding(self) -> ort.IOBinding:
        binding = super()._new_binding()
        if pools := self.served.group.pools:
            pools.bind(binding, self._ort_model.input_shapes, ())
        return binding
