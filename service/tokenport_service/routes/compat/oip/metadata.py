"""The Open Inference Protocol's health and metadata routes, and Triton's config and index."""

from typing import Any

from fastapi import APIRouter, Depends, Request

from tokenport import __version__
from tokenport_service.http.gateway import Gateway
from tokenport_service.routes import status
from tokenport_service.routes.compat.oip import infer
from tokenport_service.routes.compat.oip.infer import MODEL_VERSION, OUTPUTS
from tokenport_service.routes.status import CurrentGateway

INPUTS = ("texts", "text_pairs")
PLATFORM = "tokenport"
_NOT_READY = status.describe_503(infer.InferError)


async def _select_error_format(request: Request) -> None:
    request.state.build_error = infer.build_error


router = APIRouter(prefix="/v2", tags=[infer.TAG], dependencies=[Depends(_select_error_format)])


def _read_model_name(gateway: Gateway, path: str) -> str:
    gateway.models.find_model(name := infer.parse_model_name(gateway.models, path))
    return name


@router.get("", name="server_metadata")
async def get_server_metadata() -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    return {"name": PLATFORM, "version": __version__, "extensions": extensions}


@router.get("/health/live", name="server_live")
async def check_server_live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready", name="server_ready", responses=_NOT_READY)
async def check_server_ready(gateway: CurrentGateway) -> dict[str, bool]:
    await status.check_ready(gateway)
    return {"ready": True}


@router.post("/repository/index", name="repository_index")
async def get_repository_index(gateway: CurrentGateway) -> list[dict[str, str]]:
    state, names = "READY" if gateway.is_ready else "UNAVAILABLE", gateway.models.by_name
    return [{"name": name, "version": MODEL_VERSION, "state": state} for name in names]


@router.get("/models/{model:path}/ready", name="model_ready", responses=_NOT_READY)
async def check_model_ready(gateway: CurrentGateway, model: str) -> dict[str, Any]:
    return {"name": _read_model_name(gateway, model), **await check_server_ready(gateway)}


@router.get("/models/{model:path}/config", name="model_config")
async def get_model_config(gateway: CurrentGateway, model: str) -> dict[str, Any]:
    """The model's metadata, as a Triton model configuration."""
    return {
        "name": _read_model_name(gateway, model),
        "platform": PLATFORM,
        "max_batch_size": 0,
        "input": [
            {"name": name, "data_type": "TYPE_STRING", "dims": [-1], "optional": name != "texts"}
            for name in INPUTS
        ],
        "output": [
            {"name": name, "data_type": f"TYPE_{datatype.replace('BYTES', 'STRING')}", "dims": dims}
            for name, (datatype, dims, _) in OUTPUTS.items()
        ],
    }


@router.get("/models/{model:path}", name="model_metadata")
async def get_model_metadata(gateway: CurrentGateway, model: str) -> dict[str, Any]:
    """Every input and output, with its type and shape under the default parameters."""
    return {
        "name": _read_model_name(gateway, model),
        "versions": [MODEL_VERSION],
        "platform": PLATFORM,
        "inputs": [{"name": name, "datatype": "BYTES", "shape": [-1]} for name in INPUTS],
        "outputs": [
            {"name": name, "datatype": datatype, "shape": shape}
            for name, (datatype, shape, _) in OUTPUTS.items()
        ],
    }
