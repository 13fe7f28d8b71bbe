"""genai's n-gram speculation: it proposes what followed the same tokens earlier in the text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from attnc.diagnostics import error
from attnc.runtime.chat.sampling import Sampling
from attnc.runtime.genai_session import GenaiSession
from attnc.runtime.libraries import genai, reporting

_OPTIONS = {"ngram_size": 3, "max_draft_tokens": 8}
_HINT = "compile it with `--need speculation`"


def require_speculation(session: GenaiSession) -> None:
    if session.contract and not session.contract["abilities"].get("speculation"):
        raise error(f"the model in {session.folder} cannot speculate", hint=_HINT)
    if not hasattr(genai().GeneratorParams, "set_speculative_options"):
        raise error(f"onnxruntime-genai {genai().__version__} cannot speculate", hint="upgrade it")


def speculated(
    session: GenaiSession, ids: Sequence[int], room: int, sampling: Sampling, seed: int
) -> Iterator[int]:
    """The tokens after `ids`, from a generator of its own, until a stop token or `room` in all."""
    with reporting("onnxruntime-genai cannot speculate with this model", _HINT):
        params = genai().GeneratorParams(session.model)
        params.set_search_options(
            max_length=room,
            min_length=0,
            num_beams=1,
            do_sample=sampling.temperature > 0,
            temperature=sampling.temperature or 1.0,
            top_k=min(sampling.top_k, session.config["model"]["vocab_size"]),
            top_p=sampling.top_p,
            repetition_penalty=sampling.repetition_penalty,
            random_seed=seed,
        )
        params.set_speculative_options(**_OPTIONS)
        generator = genai().Generator(session.model, params)
        generator.append_tokens(np.array(ids, np.int32))
        while not generator.is_done():
            count = generator.token_count()
            generator.generate_next_token()
            if generator.token_count() > count:  # a stop token is not added
                yield int(generator.get_next_tokens()[0])
