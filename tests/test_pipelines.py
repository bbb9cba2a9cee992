"""Compiled modules in transformers' pipelines and in sentence-transformers."""

import logging

import pytest
import real_models
import tokenizers
import torch
import transformers
from helpers import NO_PLAN
from tiny_models import VOCABULARY, tiny

import fxcompress

TEXTS = ["w5 w9 w33", "w7 w80 w4 w12 w60"]


@pytest.fixture
def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")


@pytest.fixture(autouse=True)
def _no_complaints(caplog, monkeypatch):
    """A pipeline logs an error for a class of model that it does not know."""
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    yield
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


def before_and_after_load(model, plan, folder):
    yield (small := fxcompress.compile(model, plan))
    fxcompress.save(small, folder)
    yield fxcompress.load(folder)


def test_classification(tokenizer, tmp_path):
    model = tiny("bert", id2label={0: "bad", 1: "good"})
    expected = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")(TEXTS)
    for small in before_and_after_load(model, "int8", tmp_path):
        classify = transformers.pipeline("text-classification", model=small, tokenizer=tokenizer, device="cpu")
        for found in (classify(TEXTS), classify(TEXTS, batch_size=2)):
            assert found == [each | {"score": pytest.approx(each["score"], abs=0.05)} for each in expected]


def test_text_generation(tokenizer, tmp_path):
    def continued(model):
        write = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
        return write(TEXTS, batch_size=2, max_new_tokens=5, do_sample=False)

    model = tiny("gpt2")
    for small in before_and_after_load(model, NO_PLAN, tmp_path):
        assert continued(small) == continued(model)


@pytest.mark.slow
def test_speech_recognition_with_timestamps():
    model, name = real_models.load_model(real_models.WHISPER), real_models.WHISPER
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    parts = {"tokenizer": real_models.load_tokenizer(name), "feature_extractor": extractor, "device": "cpu"}
    sound = torch.sin(torch.arange(32_000.0) * 0.1).numpy()
    found, expected = (
        transformers.pipeline("automatic-speech-recognition", model=each, **parts)(
            sound, return_timestamps=True, generate_kwargs={"max_new_tokens": 8}
        )
        for each in (fxcompress.compile(model, NO_PLAN), model)
    )
    assert found == expected


def test_a_sentence_transformer_encodes(tokenizer, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    for part in (tiny("bert").bert, tokenizer):
        part.save_pretrained(tmp_path / "model")
    model = library.SentenceTransformer(str(tmp_path / "model"), device="cpu")
    small = fxcompress.compile(model, "int8", calibration=[TEXTS, model.preprocess(TEXTS[:1])])
    embeddings, length = small.encode(TEXTS, convert_to_tensor=True), model.max_seq_length
    assert small.similarity_pairwise(embeddings, model.encode(TEXTS)).min() > 0.99
    assert small.report.ratio > 2
    small.max_seq_length = 2
    assert (small.encode(TEXTS[0]) == small.encode("w5 w9")).all()
    assert model.max_seq_length == length
    fxcompress.save(small, tmp_path / "small")
    features = fxcompress.load(tmp_path / "small")(dict(model.preprocess(TEXTS)))
    assert torch.allclose(features["sentence_embedding"], embeddings, atol=1e-5)


@pytest.mark.slow
def test_a_pretrained_sentence_transformer_keeps_its_embeddings():
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(real_models.MINILM, device="cpu")
    small, texts = fxcompress.compile(model, "int8"), list(real_models.SENTENCES)
    for options in ({}, {"prompt": "query: ", "batch_size": 3}):
        assert small.similarity_pairwise(small.encode(texts, **options), model.encode(texts, **options)).min() > 0.995
