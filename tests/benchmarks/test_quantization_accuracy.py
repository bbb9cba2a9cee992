"""The table of method, size, accuracy and time."""

import collections
import functools
import json
import re
import string
import time

import evaluation
import pytest
import real_models as zoo
import torch
from helpers import shared_file

import fxcompress
from fxcompress import Quantize

INT4 = {"bits": 4, "group": 32, "symmetric": False}
NEAREST = INT4 | {"method": "nearest"}
CASES = [
    *((name, plan, 0, None) for name in zoo.FLOAT_PERPLEXITY for plan in ("int8", "fp8", "int4")),
    *((name, "int8", 16, 1.01) for name in zoo.FLOAT_PERPLEXITY),
    (zoo.SMOLLM2, "int4", 64, 1.125),
    (zoo.GPT2, "int4", 64, 1.06),
    *((zoo.SMOLLM2, settings, 0, None) for settings in (NEAREST | {"scaling": "none"}, INT4 | {"method": "hqq"})),
    *(
        (zoo.SMOLLM2, settings, 16, None)
        for settings in (
            NEAREST | {"scaling": "awq"},
            NEAREST | {"scaling": "smoothquant"},
            INT4 | {"scaling": "none"},
            INT4,
            INT4 | {"budget": "90MB"},
            INT4 | {"bits": 3},
            INT4 | {"bits": 3, "budget": "75MB"},
            INT4 | {"bits": 2},
            {"type": "ternary", "group": 32},
            {"ranges": "static"},
            {"activations": "int4/32"},
            {"activations": "int4/32", "rotate": True},
        )
    ),
]


def timed_compile(*arguments, **options):
    start = time.perf_counter()
    small = fxcompress.compile(*arguments, **options)
    return small, time.perf_counter() - start


def case_id(value):
    return (
        "-".join(f"{key}={each}" for key, each in value.items())
        if isinstance(value, dict)
        else str(value).split("/")[-1]
    )


@pytest.mark.parametrize(("name", "plan", "windows", "allowed"), CASES, ids=case_id)
def test_perplexity(record, name, plan, windows, allowed):
    tokenizer = zoo.load_tokenizer(name)
    example = {"input_ids": tokenizer("Hello", return_tensors="pt").input_ids, "use_cache": False}
    data = evaluation.wikitext(tokenizer, windows, start=200_000) if windows else None
    plan = plan if isinstance(plan, str) else Quantize(**plan)
    small, seconds = timed_compile(zoo.load_model(name), plan, example_inputs=example, calibration=data)
    found, size = evaluation.perplexity(small, evaluation.wikitext(tokenizer, 8)), small.report.bytes / 1e6
    is_small = plan != "int4" or size <= 90
    met = not allowed or (found <= allowed * zoo.FLOAT_PERPLEXITY[name] and seconds < 600 and is_small)
    record(f"{size:.1f} MB, {found:.2f}, {seconds:.0f} s", f"{allowed - 1:.1%}, 10 minutes" if allowed else "", met)


def sentiment(tokenizer):
    (batches, labels), data = evaluation.sst2(tokenizer, "dev"), evaluation.sst2(tokenizer, "train", 512)[0]
    return data, lambda module: evaluation.percent_equal(evaluation.predictions(module, batches), labels)


def f1(found, expected):
    """On words, without case, punctuation and articles, as SQuAD scores answers."""
    bare = (text.lower().translate(str.maketrans("", "", string.punctuation)) for text in (found, expected))
    ours, theirs = (collections.Counter(re.sub(r"\b(an?|the)\b", " ", text).split()) for text in bare)
    return 200 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def questions(tokenizer):
    """The last 64 questions calibrate, and all on other paragraphs are scored."""
    articles = json.loads(shared_file("data/squad/dev-subset.json").read_bytes())["data"]
    cases = [
        (each["question"], paragraph["context"], each["answers"][0]["text"])
        for article in articles
        for paragraph in article["paragraphs"]
        for each in paragraph["qas"]
    ]
    encode = functools.partial(tokenizer, truncation="only_second", return_token_type_ids=False, return_tensors="pt")
    seen = {context for _, context, _ in cases[-64:]}

    @torch.no_grad()
    def score(module):
        scores = []
        for question, context, answer in (case for case in cases if case[1] not in seen):
            encoded = encode(question, context)
            result, in_context = module(**encoded), torch.tensor([each == 1 for each in encoded.sequence_ids()])
            is_span = (in_context[:, None] & in_context).triu().tril(29)
            best = (result.start_logits.T + result.end_logits).where(is_span, -torch.inf).argmax()
            first, last = (encoded.token_to_chars(each) for each in divmod(int(best), len(in_context)))
            scores.append(f1(context[first.start : last.end], answer))
        return sum(scores) / len(scores)

    return [dict(encode(*case[:2])) for case in cases[-64:]], score


@pytest.mark.parametrize(
    ("name", "task", "plan"),
    [(zoo.DISTILBERT, sentiment, "int4"), (zoo.SQUAD, questions, "int8")],
    ids=["sst2", "squad"],
)
def test_distilbert(record, name, task, plan):
    model, (data, score) = zoo.load_model(name), task(zoo.load_tokenizer(name))
    small, seconds = timed_compile(model, plan, calibration=data)
    before, after = score(model), score(small)
    figure = f"{small.report.bytes / 1e6:.1f} MB, {before:.2f} -> {after:.2f}, {seconds:.0f} s"
    record(figure, "0.5 points", after >= before - 0.5)
