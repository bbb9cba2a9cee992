"""llama.cpp with a Llama model's weights in Q4_0, flash attention, and torch's number of threads."""

import gguf
import llama_cpp
import numpy as np
import torch


def _interleaved(weight, heads):
    """llama.cpp rotates neighbours, where transformers rotates halves."""
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def write_q4_0(model, path):
    """Every matrix is Q4_0, the tied head included, which is llama.cpp's fastest file. It takes tokens as numbers."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, weight in model.named_parameters():
        layer = name.split(".")[-2]
        values = (_interleaved(weight, heads[layer]) if layer in heads else weight).detach().numpy()
        kind = gguf.GGMLQuantizationType.Q4_0 if values.ndim > 1 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, (".weight",)), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    def __init__(self, path, vocabulary, flash_attention=True):
        threads, self._vocabulary = torch.get_num_threads(), vocabulary
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash_attention}
        self._model = llama_cpp.Llama(str(path), n_ctx=1024, n_batch=512, verbose=False, **options)

    def generate(self, prompt, count):
        """Greedy, with none of llama-cpp-python's own sampling code."""
        self._model.reset()
        tokens = []
        while len(tokens) < count:
            self._model.eval(tokens[-1:] or prompt)
            logits = llama_cpp.llama_get_logits_ith(self._model.ctx, -1)
            tokens.append(int(np.ctypeslib.as_array(logits, [self._vocabulary]).argmax()))
        return tokens
