"""Unedited transformers architectures with tiny configs and random weights."""

import torch
import transformers

VOCABULARY = 96
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
_WHISPER = {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 32, "d_model": 64}
_WHISPER |= {
    f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in (("ffn_dim", 64), ("attention_heads", 4))
}


def tiny(kind, layers=1, **settings):
    """Weights are large enough for each token to depend on the ones before."""
    spread = {"num_hidden_layers": layers, "initializer_range": 0.2}
    architecture, own = {
        "gpt2": ("GPT2LMHeadModel", {"n_embd": 64, "n_head": 4, "n_positions": 128, **spread}),
        "llama": ("LlamaForCausalLM", _LLAMA | spread),
        "mistral": ("MistralForCausalLM", _LLAMA | spread),
        "t5": (
            "T5ForConditionalGeneration",
            {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_heads": 4, "num_layers": layers, "decoder_start_token_id": 0}
            | {"initializer_factor": 3.0},
        ),
        "whisper": (
            "WhisperForConditionalGeneration",
            _WHISPER
            | {"encoder_layers": layers, "decoder_layers": layers, "decoder_start_token_id": 1, "init_std": 0.3}
            | {"begin_suppress_tokens": None},
        ),
        "bert": ("BertForSequenceClassification", _LLAMA | spread),
    }[kind]
    cls = getattr(transformers, architecture)
    torch.manual_seed(0)
    return cls(cls.config_class(**_TOKENS | own | settings)).eval()


def prompts(*lengths, side="left"):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(sum(lengths)))
    return {"input_ids": ids * mask, "attention_mask": mask}
