"""What vLLM's accounting on a virtual card says of a real card's memory."""

from smokehouse.run.protocol import Startup

GIB = 2**30
# What a real card spends, within vLLM's share, on things that the virtual one does not have:
# libraries' workspaces and the kernels' code, and NCCL's buffers. docs/figures.md has the basis.
_UNSEEN, _UNSEEN_WITH_NCCL = GIB // 2, 2 * GIB
# What it spends outside that share: the driver's context, and the CUDA graphs themselves. A cache
# that grows after the warm-up takes the whole card, and so loses this too.
OUTSIDE_THE_SHARE = GIB


def margin(startup: Startup, cards: int) -> int:
    """How many bytes less a real card may leave for the cache."""
    return (_UNSEEN if cards == 1 else _UNSEEN_WITH_NCCL) + OUTSIDE_THE_SHARE * startup.takes_all


def sure_tokens(startup: Startup, cards: int) -> int | None:
    """The longest context, with the margin taken off."""
    lost = margin(startup, cards)
    if not startup.cache or startup.cache <= lost:
        return None if startup.cache is None else 0
    return startup.tokens and int(startup.tokens * (1 - lost / startup.cache))


def narrow_fit(startup: Startup, cards: int) -> str | None:
    surely = sure_tokens(startup, cards)
    if surely is None or surely >= (startup.context or 0):
        return None
    return (
        f"a context of {startup.context:,} fits only if a real card spends less than "
        f"{margin(startup, cards) / GIB:g} GiB on what the virtual one cannot see. "
        f"{surely:,} fits with that allowed."
    )
