"""An env as a stack of wrappers."""

import gymnasium


def layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """The bare env first, and then each wrapper, out to `env` itself."""
    found = [env]
    while isinstance(found[-1], gymnasium.Wrapper):
        found.append(found[-1].env)
    return found[::-1]
