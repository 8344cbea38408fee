"""The sources of drafts, one in each module. PROPOSERS in config.py says which a method uses."""

from importlib import import_module

from fastdeploy_mtp.speculative.proposer import Proposer, ProposerContext


def create_proposers(context: ProposerContext) -> dict[str, Proposer]:
    """A module's create() returns None if it has nothing to draft with for this model."""
    modules = {name: import_module(f"{__name__}.{name}") for name in context.config.proposers}
    return {name: made for name, module in modules.items() if (made := module.create(context))}
