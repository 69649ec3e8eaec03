"""An inference server on a tiny model, which answers as vLLM or SGLang does, and takes faults."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

CONTEXT = 700


def save_checkpoint(folder):
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>"]
    core = Tokenizer(models.BPE({token: at for at, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=257,
        num_hidden_layers=1,
        max_position_embeddings=CONTEXT,
        initializer_range=0.2,
        **sizes,
    )
    model = LlamaForCausalLM(config).eval()
    # It then predicts mostly letters, which have a text of their own.
    model.lm_head.weight.data[94:] *= 0.1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


class Mock:
    def __init__(self, model, tokenizer, fault=None, ids=True):
        self.model, self.tokenizer, self.fault, self.ids = model, tokenizer, fault, ids
        self.seen, self.busy, self.keys, self.lock = [], 0, set(), threading.Lock()

    def encode(self, text):
        ids = self.tokenizer(text.lower() if self.fault == "lower case" else text)["input_ids"]
        return [256, *ids] if self.fault == "adds BOS to text" else ids

    def _read(self, prompt):
        """The tokens that it really runs, and by how much it scales the logits."""
        known = next((old for old in self.seen if old[16:32] == prompt[16:32] != []), prompt)
        self.seen.append(prompt)
        if self.fault == "cache ignores earlier pages":
            return known[:16] + prompt[16:], 1
        wrong = {
            "temperature": True,
            "batching": self.busy > 1,
            "long": len(prompt) > 512,
            "one token": len(prompt) == 1,
        }
        return prompt, 1.01 if wrong.get(self.fault) else 1

    def complete(self, body):
        prompt = body["prompt"]
        prompt = self.encode(prompt) if isinstance(prompt, str) else prompt
        prompt = [256, *prompt] if self.fault == "adds BOS to ids" else prompt
        prompt = prompt[-100:] if self.fault == "truncates" else prompt
        if self.fault == "short context" and len(prompt) > 100:
            return 400, {"error": "too long"}
        self.busy += 1
        time.sleep(0.1 * (self.fault == "batching"))
        with self.lock, torch.no_grad():
            (read, scale), rows, tokens = self._read(prompt), [], list(prompt)
            for _ in range(body["max_tokens"]):
                logits = self.model(torch.tensor([read + tokens[len(prompt) :]])).logits[0]
                rows += (logits[len(rows) :] * scale).log_softmax(-1)
                second = self.fault == "takes the second token"
                tokens.append(int(rows[-1].topk(2).indices[int(second)]))
        self.busy -= 1
        spell = "token_id:{}".format if self.ids else lambda t: self.tokenizer.decode([t])
        tops = (row.topk(body["logprobs"]) for row in rows)
        top = [None, *({spell(int(t)): float(p) for p, t in zip(*e, strict=True)} for e in tops)]
        start = 0 if body.get("echo") else len(prompt)
        logprobs = {"tokens": list(map(spell, tokens))[start:], "top_logprobs": top[start:]}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": body["max_tokens"]}
        return 200, {"choices": [{"logprobs": logprobs}], "usage": usage}

    def answer(self, path, body, key):
        self.keys.add(key)
        if path == "/v1/models":
            return 200, {"data": [{"id": "tiny"}]}
        if path == "/tokenize":
            return (200, {"tokens": self.encode(body["prompt"])}) if self.ids else (404, {})
        return self.complete(body)


@contextmanager
def serving(answer):
    """Yields the URL. `answer` gives a status, and JSON data or bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            status, reply = answer(self.path, body, self.headers["Authorization"])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
