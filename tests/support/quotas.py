from quantum.model.quotas import KINDS, highest


def roomy(config: str) -> str:
    """A server's config with the highest quotas, unless it has that section already."""
    if "[quotas]" in config:
        return config
    return "\n".join([config, "[quotas]", *(f"{kind} = {highest(kind)}" for kind in KINDS), ""])
