from attnc.lowering.plan import *  # noqa: F403
