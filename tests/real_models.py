"""Unedited Hugging Face models, with inputs of any size for each."""

import torch
import transformers

from fxcompress.cli.subjects import SENTENCES

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
ROBERTA = "FacebookAI/roberta-base"
VIT = "google/vit-base-patch16-224"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"
MPNET = "sentence-transformers/all-mpnet-base-v2"
DISTILGPT2 = "distilbert/distilgpt2"
DINOV2 = "facebook/dinov2-small"

FLOAT_PERPLEXITY = {SMOLLM2: 16.55, GPT2: 30.63}
"""On the first 8 windows of `evaluation.wikitext`."""


def load_model(name, dtype=torch.float32):
    [architecture] = transformers.AutoConfig.from_pretrained(name).architectures
    model = getattr(transformers, architecture).from_pretrained(name, dtype=dtype)
    return model.base_model if name == MPNET else model  # its config names a head that it has no weights for


def load_tokenizer(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def inputs_for(model, batch, length):
    name, config = model.name_or_path, model.config
    if model.main_input_name == "pixel_values":
        smooth = torch.nn.functional.interpolate(torch.randn(batch, 3, 14, 14), size=224, mode="bicubic")
        return {"pixel_values": smooth / 2}
    texts = [" ".join((SENTENCES * 8)[row:]) for row in range(batch)]
    encoded = dict(load_tokenizer(name)(texts, truncation=True, max_length=length, return_tensors="pt"))
    if not config.is_encoder_decoder:
        return encoded
    decoder_ids = encoded["input_ids"][:, :3].index_fill(1, torch.tensor(0), config.decoder_start_token_id)
    if model.main_input_name == "input_features":
        tones = torch.sin(torch.arange(16_000.0) * torch.linspace(0.05, 0.3, batch)[:, None]).numpy()
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        encoded = {"input_features": extractor(list(tones), sampling_rate=16_000, return_tensors="pt").input_features}
    return encoded | {"decoder_input_ids": decoder_ids}
