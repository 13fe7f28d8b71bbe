import json
import os

import numpy as np
import pytest

import attnc
from attnc.verification.comparison import Comparison
from tests.support.built import built, edited
from tests.support.kv import refusal
from tests.support.tiny import make, tiny

with_lm_eval = pytest.mark.skipif("ATTNC_LM_EVAL" not in os.environ, reason="run .ci/lm-eval")
QUESTIONS = [
    {"text": "The cat sat on the", "choices": ["mat", "hot tin roof", "fence"], "answer": 0},
    {"text": "It", "choices": ["is", "was a dark and stormy night"], "answer": 1},
    {"text": "One, two,", "choices": ["three", "ten"], "answer": 0},
]


@pytest.mark.parametrize("quant", ["int4", "int4_small"])
def test_a_four_bit_build_gets_every_logit_from_an_accurate_head(quant, tmp_path):
    """Only the head is quantised, and the vocabulary is large enough for a shortlist."""
    model = make("mistral", tmp_path / "wide", vocab_size=16384, tie_word_embeddings=False)
    alone = 'target head { ort = "1.32", quant_overrides = [["model.*", none]] }\ntarget '
    model.spec.write_text(model.spec.read_text().replace("\ntarget ", f"\n{alone}", 1))
    ids, errors = model.tokens(20), []
    for options in ({"needs": ["scoring"]}, {"logits": "all"}):
        result = attnc.compile(model.spec, tmp_path / "out", quant=quant, capacity=64, **options)
        assert result.explanation.data["abilities"]["scoring"]["available"] == (not errors)
        driver = attnc.Driver(result.folder)
        driver.step([ids])
        errors.append(Comparison(driver.output("logits")[0], model.logits(ids)).error)
    assert errors[0] < 0.15 < 0.5 < errors[1]


def test_what_rules_it_out_is_refused():
    spec = edited(
        "llama",
        ("\ntarget ", '\ntarget a { ort = 1.32, quant_overrides = [["*", int4]] }\ntarget '),
    )
    assert "gives the head 4 bits" in refusal(attnc.explain, spec, needs=["scoring"])
    assert "--logits last" in refusal(
        attnc.explain, tiny("llama").spec, needs=["scoring"], logits="last"
    )


@with_lm_eval
@pytest.mark.parametrize(
    ("name", "quant", "tolerance"),
    [
        ("llama", "none", 1e-4),
        ("mistral", "none", 1e-4),
        ("gemma3", "none", 1e-4),
        ("gemma4", "none", 1e-4),
        ("lfm2", "none", 1e-4),
        ("mistral", "int8", 0.02),
        ("mistral", "int4", 0.2),
    ],
)
def test_lm_eval_scores_it_as_it_scores_transformers(name, quant, tolerance, tmp_path):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }

    def likelihoods(model, **arguments):
        manager = TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(model, arguments, [dict(task)], task_manager=manager)
        return [p for sample in found["samples"]["local"] for p, _ in sample["filtered_resps"]]

    folder = built(name, needs=("scoring",), quant=quant)
    got = likelihoods("onnxruntime-genai", pretrained=str(folder))
    peer = HFLM(tiny(name).model, tokenizer=str(tiny(name).folder), add_bos_token=False)
    assert len(got) == 7
    np.testing.assert_allclose(got, likelihoods(peer), rtol=tolerance)
