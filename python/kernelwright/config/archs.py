"""The one order of precedence for archs, on every route."""

from dataclasses import replace

from kernelwright.arch.request import ArchRequest, FindDevices, Source
from kernelwright.arch.sets import Arch
from kernelwright.config.model import UNNAMED, Config
from kernelwright.config.switches import Switches
from kernelwright.environment import Environment

TORCH_VARIABLE = "TORCH_CUDA_ARCH_LIST"


def requested_archs(
    config: Config,
    devices: FindDevices = tuple,
    *,
    given: str | None = None,
    origin: str = "--archs",
    env: Environment | None = None,
    gpus: FindDevices = tuple,
    for_later_gpus: bool = False,
) -> ArchRequest:
    """Return the request of the first source that has one. A route leaves out those that it lacks.

    The sources are the list `given` for this build by `origin`, the variables in `env`, the `gpus`,
    the project's `archs` and the default set. `devices` only gives the word "native" its meaning.
    With `for_later_gpus`, the newest of the `gpus` also gets PTX, as from torch's own builder.
    """

    def request(source: Source, text: str, origin: str) -> ArchRequest:
        return replace(config.arch_request(text, origin, devices), source=source)

    if given is not None:
        return request("given", given, origin)
    if env:
        own_variable = Switches(env, config.env_prefix).variable("CUDA_ARCH_LIST")
        for variable in (TORCH_VARIABLE, own_variable):
            if listed := env.get(variable):
                return request("variable", listed, variable)
    if capabilities := sorted(set(gpus())):
        listed = " ".join(str(Arch(*each)) for each in capabilities)
        return request("gpus", listed + ("+PTX" if for_later_gpus else ""), "this machine's GPUs")
    if UNNAMED in config.archs:
        return request("project", config.archs[UNNAMED], f"{config.origin}archs")
    if "default" in config.archs:
        return request("project", "default", f"{config.origin}archs.default")
    return request("default", "default", "the default set")
