"""Folders that onnxruntime-genai's own model builder writes for the tiny checkpoints."""

import functools
import runpy
import sys
from unittest import mock

from tests.support.tiny import tiny


@functools.cache
def exported(name, precision="fp32"):
    """In this process, which has torch already. The builder imports from its own folder."""
    import onnxruntime_genai.models as models

    source = tiny(name).folder
    out = source.with_name(f"{name}-builder-{precision}")
    arguments = ["builder", "-i", source, "-o", out, "-c", out.with_name("scratch")]
    arguments += ["-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"]
    with (
        mock.patch.object(sys, "argv", [*map(str, arguments)]),
        mock.patch.object(sys, "path", [*models.__path__, *sys.path]),
    ):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    return out
