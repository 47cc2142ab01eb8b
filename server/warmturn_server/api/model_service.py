"""warmturn.v1.ModelService."""

from warmturn.v1 import model_service_pb2 as pb
from warmturn_server.api import convert
from warmturn_server.loading import ServedModel

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["ModelService"]


class ModelService:
    def __init__(self, model: ServedModel) -> None:
        self._model = model

    async def GetModel(self, request: pb.GetModelRequest) -> pb.GetModelResponse:
        model = self._model
        return pb.GetModelResponse(
            name=model.name,
            context_length=model.chat.context_length,
            device=model.compiled.target.device,
            precision=model.compiled.target.precision,
            kv_layout=model.layout,
            fingerprint=model.compiled.fingerprint,
            kv_dtype=model.kv_type,
            kv_capacity_tokens=model.runner.capacity,
            vocab_size=model.chat.num_token_ids,
            default_settings=convert.write_settings(model.chat.defaults),
        )
