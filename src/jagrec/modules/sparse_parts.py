"""The parts of a model that its copies share, since they are large and may be sharded."""

from torch import nn

from jagrec.modules.collection import Collection
from jagrec.modules.id_maps import ManagedCollisionCollection


def sparse_parts_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the outermost collections and id maps, under each of their paths."""
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        is_inner = any(not outer or path.startswith(f"{outer}.") for outer in found)
        if isinstance(module, Collection | ManagedCollisionCollection) and not is_inner:
            found[path] = module
    return found
