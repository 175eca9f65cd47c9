"""Optional modules. One that is not installed is None, and its part is left out."""

from importlib import import_module
from importlib.util import find_spec


def optional(name):
    return import_module(name) if find_spec(name.partition(".")[0]) else None


distrax = optional("distrax")
figures = optional("matplotlib.figure")
flowjax = optional("flowjax.bijections")
npd = optional("numpyro.distributions")
scoringrules = optional("scoringrules")
statsmodels = optional("statsmodels.genmod.families")
tfp = optional("tensorflow_probability.substrates.jax")
tfd = tfp and tfp.distributions
torch = optional("torch")
td = torch and torch.distributions
tweedie = optional("tweedie")

MODULES = {
    "Distrax": distrax,
    "FlowJAX": flowjax,
    "NumPyro": npd,
    "PyTorch": td,
    "scoringrules": scoringrules,
    "statsmodels": statsmodels,
    "TFP": tfd,
    "tweedie": tweedie,
}
ABSENT = [name for name, module in MODULES.items() if module is None]
TORCH_DEVICE = "cuda" if torch and torch.cuda.is_available() else "cpu"

for module in filter(None, (npd, td)):
    module.Distribution.set_default_validate_args(False)


def installed(contenders):
    return {name: call for name, call in contenders.items() if name not in ABSENT}
