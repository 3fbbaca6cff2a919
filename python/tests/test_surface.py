"""The public interface is what surface.txt says. A line that changes or goes breaks users' code.

To record an addition: python python/tests/test_surface.py > python/tests/surface.txt
"""

import dataclasses
import importlib
import inspect
import pkgutil
import typing
from pathlib import Path

import torch
from transformers import PreTrainedConfig

import qdelta
from qdelta._call import Call, Keywords

# Classes that only the package makes.
RETURNED = ("qdelta.Patch", "qdelta.memory.Head", "qdelta.memory.Trial")
LAYERS = {
    "": {},
    ", rule='gdn', decay='key'": {"rule": "gdn", "decay": "key"},
    ", rule='linear', conv_size=0": {"rule": "linear", "conv_size": 0},
}


def public_modules():
    found = [module.name for module in pkgutil.walk_packages(qdelta.__path__, "qdelta.")]
    return ["qdelta", *sorted(name for name in found if "._" not in name)]


def signature(function):
    """Names, kinds and defaults, without annotations."""
    whole = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in whole.parameters.values()]
    if inspect.isclass(function) and issubclass(function, PreTrainedConfig):
        parameters = [p for p in parameters if p.name in function.__annotations__]
    return str(inspect.Signature(parameters))


def describe_class(name, kind):
    bases = [base for base in kind.__mro__[1:-1] if not base.__name__.startswith("_")]
    bases = [base for base in bases if not base.__name__.endswith("Mixin")]  # transformers' own
    yield f"class {name}({', '.join(base.__name__ for base in bases)})"
    if not issubclass(kind, Exception) and not inspect.isabstract(kind) and name not in RETURNED:
        yield f"{name}{signature(kind)}"
    # The signature has the fields.
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    members = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("qdelta"):
            members |= vars(base)
    for member, value in sorted(members.items()):
        special = member in ("__bool__", "__enter__", "__exit__", "__format__", "__len__")
        if (special or not member.startswith("_")) and member not in (
            *fields,
            *getattr(kind, "_fields", ()),
        ):
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def describe(name, value):
    if inspect.isclass(value):
        yield from describe_class(name, value)
    elif isinstance(value, torch.library.CustomOpDef):
        # Exported programs hold the schema.
        yield f"{name} is {getattr(torch.ops.qdelta, name.rpartition('.')[2]).default._schema}"
    else:
        yield f"{name}{signature(value) if inspect.isfunction(value) else ''}"


def surface():
    for name in public_modules():
        module = importlib.import_module(name)
        yield f"module {name}"
        for member in getattr(module, "__all__", []):
            yield from describe(f"{name}.{member}", getattr(module, member))
    for name, hint in Keywords.__annotations__.items():
        choices = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
        among = f" of {', '.join(choices)}" if choices else ""
        yield f"**keywords: {name}={Call._field_defaults[name]!r}{among}"
    # Saved models hold these names and shapes.
    for arguments, options in LAYERS.items():
        for name, tensor in qdelta.nn.QDelta(12, 2, **options).state_dict().items():
            yield f"QDelta(12, 2{arguments}) saves {name} {list(tensor.shape)}"
    config = qdelta.lm.QDeltaConfig(num_hidden_layers=2, attention_layers=[1], lam_gate=True)
    with torch.device("meta"):
        saved = qdelta.lm.QDeltaForCausalLM(config).state_dict()
    for name, tensor in saved.items():
        yield f"QDeltaForCausalLM saves {name} {list(tensor.shape)}"


def test_the_public_interface():
    pinned = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()
    found = list(surface())
    assert [line for line in pinned if line not in found] == [], "these are broken"
    assert [line for line in found if line not in pinned] == [], "these are not recorded"


def test_each_public_module_lists_its_names():
    for name in public_modules():
        module = importlib.import_module(name)
        own = [
            member
            for member, value in vars(module).items()
            if not member.startswith("_") and getattr(value, "__module__", None) == name
        ]
        assert set(own) <= set(getattr(module, "__all__", [])), name


if __name__ == "__main__":
    print(*surface(), sep="\n")
