"""What whole processes cost: loading, a long prompt's memory, and attnc's commands."""

import subprocess
import sys

from attnc.resources import SPECS
from tests.bench.meters import ATTNC, measured
from tests.bench.peer import CACHE

LONG_PROMPT = 6000
_LOAD = """
import json, sys, time, onnxruntime_genai as genai
config = genai.Config(sys.argv[1])
options = {"session_options": {"intra_op_num_threads": int(sys.argv[2])}}
config.overlay(json.dumps({"model": {"decoder": options}}))
start = time.perf_counter()
model = genai.Model(config)
print(time.perf_counter() - start)
"""
_PROMPT = f"""
params = genai.GeneratorParams(model)
params.set_search_options(max_length={LONG_PROMPT + 8})
genai.Generator(model, params).append_tokens(list(range(1000, {1000 + LONG_PROMPT})))
"""


def load_seconds(folder, threads):
    command = [sys.executable, "-c", _LOAD, folder, str(threads)]
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def peak_mib(folder, threads):
    return measured([sys.executable, "-c", _LOAD + _PROMPT, folder, str(threads)]).peak_mib


def command_seconds(repeats=3):
    """On SmolLM2-135M in int4, once it has been compiled."""
    given = [SPECS / "smollm2.kv", "--quant", "int4"]
    commands = {
        "`attnc compile` with nothing to do": ["compile", *given, "-o", CACHE / "up-to-date"],
        "`attnc run` to its first token": ["run", *given, "Hello", "--max-tokens", "1"],
    }
    return {
        name: [measured([*ATTNC, *command]).seconds for _ in range(repeats + 1)][1:]
        for name, command in commands.items()
    }
