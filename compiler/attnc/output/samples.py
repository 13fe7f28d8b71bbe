"""The model card's programs, which run in the folder as they stand."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

from attnc import manifest
from attnc.backends.packages import PACKAGES
from attnc.backends.registry import BACKENDS, HOST
from attnc.prompts.pipeline import FILE
from attnc.prompts.reading import CONFIG, TEMPLATE

_ROOM = 2048

_GENAI = """\
{imports}import onnxruntime_genai as og

{preload}model = og.Model(".")
tokenizer = og.Tokenizer(model)
{prompt}
params = og.GeneratorParams(model)
params.set_search_options(max_length={room})  # genai allocates this much cache at once
generator = og.Generator(model, params)
generator.append_tokens(prompt)
for _ in range(200):
    if not generator.is_done():
        generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]))
"""
_CHAT = """\
tokenizer.update_options(add_special_tokens="false")  # the chat template writes them
messages = [{"role": "user", "content": "Why is the sky blue?"}]
prompt = tokenizer.encode(tokenizer.apply_chat_template(messages=json.dumps(messages)))
"""
_COMPLETION = 'prompt = tokenizer.encode("Once upon a time")\n'
_PRELOAD = "onnxruntime.preload_dlls()  # pip puts the GPU's libraries on no path\n"
_DRIVER = """\
import attnc

driver = attnc.Driver(".")
logits = driver.step([[1, 2, 3]])
print(logits[0].argmax())
"""
_JAVASCRIPT = """\
import { pipeline } from "@huggingface/transformers";

const generate = await pipeline("text-generation", "OWNER/NAME");
const [reply] = await generate("Once upon a time", { max_new_tokens: 20 });
console.log(reply.generated_text);
"""


def has_template(files: Mapping[str, bytes]) -> bool:
    """Whether these tokenizer files give genai a chat template."""
    config = json.loads(files.get(CONFIG, b"{}")) if FILE in files else {}
    return TEMPLATE in files or bool(config.get("chat_template"))


def running(described: manifest.Manifest, is_chat: bool) -> Iterator[str]:
    """The card's paragraphs on how to run the model."""
    contract, requires = described["contract"], described["requires"]
    ort, genai = PACKAGES[contract["provider"]]
    install = f'pip install "{ort}>={requires["onnxruntime"]}"'
    if "layout" in described:
        yield "With transformers.js, in Node or in a browser, under the name that you upload it as:"
        yield f"```js\n{_JAVASCRIPT}```"
    if requires["genai"] and FILE in described["files"]:
        yield "With onnxruntime-genai, in this folder:"
        yield f'```sh\n{install} "{genai}>={requires["genai"]}"\n```'
        yield f"```python\n{_in_genai(contract, is_chat)}```"
    else:
        yield "On token ids, in this folder, with attnc and:"
        yield f"```sh\n{install}\n```"
        yield f"```python\n{_DRIVER}```"


def _in_genai(contract: manifest.Contract, is_chat: bool) -> str:
    on_gpu = BACKENDS[contract["provider"]] is not HOST
    return _GENAI.format(
        imports="import json\n\n" * is_chat + "import onnxruntime\n" * on_gpu,
        preload=_PRELOAD * on_gpu,
        prompt=_CHAT if is_chat else _COMPLETION,
        room=max(min(_ROOM, contract["capacity"]), manifest.least_allocation(contract)),
    )
