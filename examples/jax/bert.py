"""A port of BERT's encoder to Flax, which takes its weights from the torch model."""

import flax.linen as nn
import jax

import parity


class Layer(nn.Module):
    heads: int
    inner: int
    epsilon: float
    approximate: bool

    @nn.compact
    def __call__(self, x, visible):
        attended = nn.MultiHeadAttention(self.heads, name="attention")(x, mask=visible)
        x = nn.LayerNorm(self.epsilon, name="attention_norm")(x + attended)
        inner = nn.gelu(nn.Dense(self.inner, name="up")(x), self.approximate)
        return nn.LayerNorm(self.epsilon, name="norm")(
            x + nn.Dense(x.shape[-1], name="down")(inner)
        )


def parameters(model):
    """The torch model's weights, in Flax's layout."""
    heads, width = model.config.num_attention_heads, model.config.hidden_size

    def array(tensor):
        return tensor.detach().double().numpy().astype(str(tensor.dtype).removeprefix("torch."))

    def dense(layer, kernel=None, bias=(-1,)):
        weight = array(layer.weight).T
        shaped = weight.reshape(kernel or weight.shape)
        return {"kernel": shaped, "bias": array(layer.bias).reshape(bias)}

    def norm(layer):
        return {"scale": array(layer.weight), "bias": array(layer.bias)}

    def block(layer):
        attention = {
            name: dense(getattr(layer.attention.self, name), (width, heads, -1), (heads, -1))
            for name in ("query", "key", "value")
        }
        attention["out"] = dense(layer.attention.output.dense, (heads, -1, width))
        return {
            "attention": attention,
            "attention_norm": norm(layer.attention.output.LayerNorm),
            "up": dense(layer.intermediate.dense),
            "down": dense(layer.output.dense),
            "norm": norm(layer.output.LayerNorm),
        }

    embeddings = model.embeddings
    return {
        "words": array(embeddings.word_embeddings.weight),
        "positions": array(embeddings.position_embeddings.weight),
        "types": array(embeddings.token_type_embeddings.weight),
        "norm": norm(embeddings.LayerNorm),
        "layers": [block(layer) for layer in model.encoder.layer],
        "pooler": dense(model.pooler.dense),
    }


def port(model, approximate=False):
    config = model.config
    epsilon, padding = config.layer_norm_eps, config.pad_token_id
    layer = Layer(config.num_attention_heads, config.intermediate_size, epsilon, approximate)

    @jax.jit
    def bert(params, input_ids, attention_mask=None, token_type_ids=0):
        words = params["words"][input_ids]
        # As in torch, the padding token's embedding is not trained.
        words = jax.numpy.where(
            input_ids[..., None] == padding, jax.lax.stop_gradient(words), words
        )
        x = words + params["types"][token_type_ids] + params["positions"][: input_ids.shape[1]]
        x = nn.LayerNorm(epsilon).apply({"params": params["norm"]}, x)
        visible = None if attention_mask is None else attention_mask[:, None, None] > 0
        for weights in params["layers"]:
            x = layer.apply({"params": weights}, x, visible)
        pooled = nn.tanh(x[:, 0] @ params["pooler"]["kernel"] + params["pooler"]["bias"])
        return {"last_hidden_state": x, "pooler_output": pooled}

    return parity.from_jax(bert, parameters(model))


def port_with_default_gelu(model):
    """Flax's GELU is the tanh form unless it is told otherwise, and BERT's is the exact one."""
    return port(model, approximate=True)
