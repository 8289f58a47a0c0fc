"""Describe the installed public surface as JSON. A release's description is kept beside this file.

python -m tests.release.surface > tests/release/VERSION/surface.json
"""

import inspect
import json
import pkgutil

import typer

import fgblocks
from fgblocks.cli.app import app
from fgblocks.spec import registry
from tests.models.test_systems import SYSTEMS, system

MODULES = ["", ".testing", ".workflows.knowledge", ".workflows.places", ".workflows.video"]
POOL = ["forward", "forward_aux", "accumulate", "finish", "calibrate"]
MEMBERS = {
    "fgblocks:Model": [
        *("forward", "forward_aux", "forward_chunks", "create_transform", "freeze_backbone"),
        *("param_groups", "group_matcher", "no_weight_decay", "save_pretrained"),
    ],
    "fgblocks:Objective": ["forward"],
    "fgblocks:Context": ["build"],
    "fgblocks:NetVLADPool": POOL,
    "fgblocks:GhostVLADPool": POOL,
    "fgblocks:ActionVLADPool": POOL,
    "fgblocks:FourierKernelEncoder": ["forward", "calibrate"],
    "fgblocks:CasAttention": ["forward", "forward_aux", "calibrate"],
    "fgblocks:BinaryNeuralTree": ["forward", "forward_aux", "loss"],
    "fgblocks:SemanticProjectionHead": ["forward", "loss", "calibrate", "set_embeddings"],
    "fgblocks.workflows.places:HardNegativeMiner": ["mine"],
}
# Only the library constructs these, so their arguments are not public.
NOT_CONSTRUCTED = {"fgblocks:Model", "fgblocks:Context", "fgblocks:SpecError"}


def signature(name):
    """[name, kind, default] for each parameter of the callable `module:attribute`."""
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def public_names():
    for module in MODULES:
        for name in pkgutil.resolve_name(f"fgblocks{module}").__all__:
            if f"fgblocks{module}:{name}" not in NOT_CONSTRUCTED:
                yield f"fgblocks{module}:{name}"
    for owner, members in MEMBERS.items():
        yield from (f"{owner}.{member}" for member in members)


def factories():
    """Each shipped block, with the name by which an installed entry point imports it."""
    loaded = {entry.qualified: entry.load() for entry in registry.entries()}
    return {name: f"{f.__module__}:{f.__name__}" for name, f in sorted(loaded.items())}


def flags():
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        found[name] = {f"argument {i}": {"many": p.nargs == -1} for i, p in enumerate(arguments)}
        for option in (p for p in command.params if p not in arguments):
            default = getattr(option.default, "value", option.default)
            for flag in (*option.opts, *option.secondary_opts):
                facts = {"required": option.required, "many": option.multiple}
                found[name][flag] = facts | {"default": None if option.required else default}
    return found


def saved_shape(name):
    """What a saved model of one system holds."""
    model = system(name, num_classes=3)
    state = {key: list(value.shape) for key, value in model.state_dict().items()}
    return {"resolved_spec": model.recipe.resolved_spec, "state": state}


if __name__ == "__main__":
    surface = {
        "version": fgblocks.__version__,
        "signatures": {name: signature(name) for name in (*public_names(), *factories().values())},
        "factories": factories(),
        "flags": flags(),
        "systems": {name: saved_shape(name) for name in SYSTEMS},
    }
    # One line an entry, so that the file can be read and searched.
    parts = []
    for title, part in surface.items():
        if isinstance(part, dict):
            lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in part.items())
            parts.append(f' "{title}": {{\n{lines}\n }}')
        else:
            parts.append(f' "{title}": {json.dumps(part)}')
    print("{\n" + ",\n".join(parts) + "\n}")
