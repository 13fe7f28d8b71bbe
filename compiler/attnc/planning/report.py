from attnc.emission.report import *  # noqa: F403
