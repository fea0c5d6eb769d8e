"""A step of the image's build: download the models, and compile their tables and the kernels.

Arguments are the compute capabilities, such as 90, to compile the GPU kernels for.
"""

import itertools
import sys

# The server imports every module that declares a kernel.
import tokenport_service.server.serve  # noqa: F401
from tokenport.jit import compile_kernels
from tokenport_service.flags import read_settings
from tokenport_service.models import Models, read_models
from tokenport_service.observability.logs import configure_logging
from tokenport_service.scheduling.sizing import resolve_settings

settings = resolve_settings(
    read_settings().model_copy(update={"device": "cpu", "log_format": "text"})
)
configure_logging(settings)
compile_kernels()  # Also those that only a model mounted later would need.
for model in Models(read_models(settings), settings):
    model.tokenizer.warm_up()

if capabilities := sys.argv[1:]:
    from tokenport.engines.gpu import cubins, passes

    for body, capability in itertools.product(passes.ALL, capabilities):
        cubins.load_cubin(body, int(capability))
