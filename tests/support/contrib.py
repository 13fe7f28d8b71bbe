"""Conversations and cases that the tests of the contrib kernels and the int8 cache share."""

from attnc import manifest
from tests.support.masked import BLOCK, text

ROOM = "capacity = 1024"
# Two rows: a padded prompt, tokens, a ragged turn past the window, and tokens again.
TURNS = [(300, 7), (1, 1), (1, 1), (3, 290), (1, 1), (140, 139), (1, 1)]
CUDA = {"provider": "cuda", "dtype": "f16"}
IMAGES = "(causal or same_block(image))"
ALL, DECODE, READER = ["gqa_decode", "gqa_prefill"], ["gqa_decode"], ["gqa_reader"]
RING = [*READER, "gqa_window_prefill"]


def rules(folder):
    groups = manifest.read(folder)["plan"]["groups"]
    decisions = [each for group in groups for each in group["decisions"].items()]
    return [name for name, decision in decisions if name.startswith("gqa_") and decision["on"]]


def rows_with_images():
    rows = [text(460, seed) for seed in (1, 2)]
    rows[0][100:150] = [BLOCK] * 50
    rows[1][110:290] = [BLOCK] * 180
    return rows
