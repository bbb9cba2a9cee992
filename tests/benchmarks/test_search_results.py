"""What `search` finds in its default time, scored on data that it never saw."""

import functools

import evaluation
import peers
import pytest
import real_models as zoo
import torch
from helpers import shared_file

import fxcompress


def search(model, calibration, tmp_path, **options):
    found = fxcompress.search(model, calibration=calibration, **options)
    found.write_html(tmp_path / "report.html")
    print(found, tmp_path / "report.html", sep="\n")
    return found


def passages(tokenizer, sentences):
    """Batches of 8 x 128 tokens."""
    ids = torch.tensor([token for each in tokenizer(sentences, add_special_tokens=False).input_ids for token in each])
    rows = torch.nn.functional.pad(ids.unfold(0, 126, 126), (1, 1), value=tokenizer.sep_token_id)
    rows[:, 0] = tokenizer.cls_token_id
    return [{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in rows.split(8)[:-1]]


def race_the_runtime(race, found, model, folder, size, target):
    inputs = {name: each for name, each in zoo.inputs_for(model, *size).items() if name != "token_type_ids"}
    sessions = peers.dynamic_int8(model, {name: each.repeat(2, 1)[:2, :16] for name, each in inputs.items()}, folder)
    others = {f"ORT {name}": peers.runner(session, inputs) for name, session in sessions.items()}
    race(functools.partial(found.model, **inputs), others, target, seconds=0.1, rounds=7)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """The search sees only training sentences, which the model knows by heart."""
    model, tokenizer = zoo.load_model(zoo.DISTILBERT), zoo.load_tokenizer(zoo.DISTILBERT)
    batches, labels = evaluation.sst2(tokenizer, "train", 4096, is_sorted=False)

    def accuracy(module):
        return evaluation.percent_equal(evaluation.predictions(module, batches[:32]), labels[:1024])

    return (
        model,
        tokenizer,
        search(model, batches[32:], tmp_path_factory.mktemp("found"), evaluate=accuracy, max_drop=1),
    )


def test_distilbert_accuracy(classifier, record):
    _, tokenizer, found = classifier
    batches, labels = evaluation.sst2(tokenizer, "dev")
    accuracy, least = (
        evaluation.percent_equal(evaluation.predictions(found.model, batches), labels),
        evaluation.FLOAT_SST2 - 1,
    )
    record(f"{accuracy:.2f} with {found.best.name}", f"{least:.2f}", accuracy >= least)


@pytest.mark.parametrize(("size", "target"), [((8, 128), 2.5), ((1, 32), 2)])
def test_distilbert_speed(classifier, race, tmp_path, size, target):
    race_the_runtime(race, classifier[2], classifier[0], tmp_path, size, target)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    model, tokenizer = zoo.load_model(zoo.MINILM), zoo.load_tokenizer(zoo.MINILM)
    batches = passages(tokenizer, shared_file("data/wikitext2/valid.txt").read_text("utf-8").splitlines())

    def embeddings(module, part):
        return torch.cat([module(**each).last_hidden_state.mean(1) for each in part])

    with torch.no_grad():
        scored, unseen = ((part, embeddings(model, part)) for part in (batches[-32:-16], batches[-16:]))

    def cosine(part, expected, module):
        return float(torch.cosine_similarity(embeddings(module, part), expected).mean())

    found = search(model, batches[:-32], tmp_path_factory.mktemp("found"), evaluate=functools.partial(cosine, *scored))
    return model, found, cosine(*unseen, found.model)


def test_minilm_cosine(embedder, record):
    record(f"{embedder[2]:.4f} with {embedder[1].best.name}", "0.99", embedder[2] >= 0.99)


def test_minilm_speed(embedder, race, tmp_path):
    race_the_runtime(race, embedder[1], embedder[0], tmp_path, (8, 128), 1.5)


def test_smollm2_size(record, tmp_path):
    """llama.cpp's Q4_0 has a perplexity of 20.66 at 90 MB."""
    model, tokenizer = zoo.load_model(zoo.SMOLLM2), zoo.load_tokenizer(zoo.SMOLLM2)
    unseen, scored, calibration = (
        evaluation.wikitext(tokenizer, *each) for each in ((8,), (8, 200_000), (20, 400_000))
    )
    allowed = torch.tensor(20.66 / zoo.FLOAT_PERPLEXITY[zoo.SMOLLM2]).log().item()

    def likelihood(module):
        return -torch.tensor(evaluation.perplexity(module, scored)).log()

    found = search(model, calibration, tmp_path, evaluate=likelihood, max_drop=allowed, aim="size")
    size, perplexity = found.best.bytes / 1e6, evaluation.perplexity(found.model, unseen)
    record(
        f"{size:.1f} MB at {perplexity:.2f}, {found.best.name}",
        "67.5 MB at 20.66",
        size <= 67.5 and perplexity <= 20.66,
    )
