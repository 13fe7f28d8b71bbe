from attnc.lowering.storage import *  # noqa: F403
