"""Writes a Llama checkpoint with a byte-level tokenizer, such as SmolLM2's, for llama.cpp.

python write_gguf.py model.gguf [F16 or Q8_0 or Q4_0]
"""

import json
import sys

import gguf
from transformers import AutoModelForCausalLM, AutoTokenizer


def in_pairs(weight, heads):
    """llama.cpp rotates neighbouring features, and transformers the two halves of a head."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def write(path, kind="F16", name="HuggingFaceTB/SmolLM2-135M"):
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config, tokenizer = model.config, AutoTokenizer.from_pretrained(name)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    special = tokenizer.get_added_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds[token in special] for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for own, tensor in model.named_parameters():
        weight, layer = tensor.detach().numpy(), own.split(".")[-2]
        weight = in_pairs(weight, heads[layer]) if layer in heads else weight
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        theirs = names.get_name(own, try_suffixes=[".weight"])
        writer.add_tensor(theirs, gguf.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(*sys.argv[1:])
