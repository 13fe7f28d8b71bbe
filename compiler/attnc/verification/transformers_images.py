"""The arrays that transformers' image processor makes for `verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from attnc.checkpoints.hub import PROCESSOR_CONFIGS
from attnc.runtime.libraries import reporting
from attnc.runtime.session import MediaInputs
from attnc.verification.image_files import Processor
from attnc.verification.transformers_model import INPUT_NAMES, quietly


def transformers_images(checkpoint: Path) -> Processor | None:
    """None if the checkpoint does not say how its images are processed."""
    if not any((checkpoint / name).is_file() for name in PROCESSOR_CONFIGS):
        return None
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with quietly(), reporting(f"transformers cannot load the image processor of {checkpoint}"):
        auto: Any = AutoImageProcessor
        processor = auto.from_pretrained(checkpoint, backend="pil", trust_remote_code=False)

    def process(image: Any) -> MediaInputs:
        with quietly(), reporting("transformers cannot process an image"):
            found = processor(images=[image], do_convert_rgb=True, return_tensors="np")
        names = INPUT_NAMES.items()
        return {ours: np.asarray(found[theirs]) for ours, theirs in names if theirs in found}

    return process
