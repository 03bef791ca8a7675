"""Independent answers: plain transformers, one prompt at a time, with no cache and none of circuits' code."""

from contextlib import ExitStack, contextmanager

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Plain:
    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
        self.model.requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.layers = self.model.model.layers
        self.config = self.model.config
        self.post_norm = self.config.model_type in ("gemma2", "olmo2")

    def ids(self, text):
        messages = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)[
            "input_ids"
        ]

    def attention_output(self, layer):
        """The module whose output attention adds to the residual stream."""
        block = self.layers[layer]
        return block.post_attention_layernorm if self.post_norm else block.self_attn.o_proj

    def mlp_output(self, layer):
        return self.layers[layer].post_feedforward_layernorm if self.post_norm else self.layers[layer].mlp

    def gain(self, layer):
        if not self.post_norm:
            return torch.ones(self.config.hidden_size)
        return self.layers[layer].post_attention_layernorm.weight + (self.config.model_type == "gemma2")

    def run(self, text):
        """Last-token activations by layer, and the logits."""
        seen = {"z": [], "o": [], "mlp": [], "resid": []}
        with ExitStack() as stack:
            for layer, block in enumerate(self.layers):
                for name, module in (("o", block.self_attn.o_proj), ("mlp", self.mlp_output(layer)), ("resid", block)):
                    stack.enter_context(module.register_forward_hook(lambda m, i, o, n=name: seen[n].append(o[0, -1])))
                hook = block.self_attn.o_proj.register_forward_pre_hook(lambda m, i: seen["z"].append(i[0][0, -1]))
                stack.enter_context(hook)
            logits = self.model(torch.tensor([self.ids(text)]), use_cache=False).logits[0, -1]
        return {name: torch.stack(values) for name, values in seen.items()} | {"logits": logits}

    def head_scores(self, text, directions):
        """Each head's share of what attention adds, along that layer's direction."""
        seen = self.run(text)
        scores = torch.zeros(len(directions), self.config.num_attention_heads)
        for layer, direction in enumerate(directions):
            scale = (seen["o"][layer].pow(2).mean() + self.config.rms_norm_eps).sqrt() if self.post_norm else 1
            columns = self.layers[layer].self_attn.o_proj.weight.chunk(self.config.num_attention_heads, dim=1)
            for head, (w_o, z) in enumerate(zip(columns, seen["z"][layer].chunk(len(columns)), strict=True)):
                scores[layer, head] = (w_o @ z * self.gain(layer) / scale) @ direction
        return scores

    def ov_directions(self, vector, last):
        directions = [vector]
        heads, shared = self.config.num_attention_heads, self.config.num_key_value_heads
        for layer in range(last, 0, -1):
            attention = self.layers[layer].self_attn
            w_o, w_v = attention.o_proj.weight.chunk(heads, dim=1), attention.v_proj.weight.chunk(shared)
            folded = self.gain(layer) * directions[0]
            directions.insert(0, sum(w_v[h // (heads // shared)].T @ (w_o[h].T @ folded) for h in range(heads)))
        return directions

    def gradient_directions(self, texts, vector, last):
        nudges = torch.zeros(last + 1, self.config.hidden_size, requires_grad=True)

        def nudge(layer):
            return lambda m, i, out: torch.cat([out[:, :-1], out[:, -1:] + nudges[layer]], dim=1)

        with ExitStack() as stack:
            for layer in range(last + 1):
                stack.enter_context(self.attention_output(layer).register_forward_hook(nudge(layer)))
            sum(self.run(text)["resid"][last] @ vector for text in texts).backward()
        return nudges.grad / len(texts)

    @contextmanager
    def editing(self, text, heads, vectors, replace=False):
        """Edit head outputs at the prompt's last token, however long the sequence grows."""
        position = len(self.ids(text)) - 1

        def edit(head, vector):
            def hook(module, inputs):
                z = inputs[0].clone()
                part = z[0, position].view(self.config.num_attention_heads, -1)[head]
                part.copy_(torch.as_tensor(vector) + (0 if replace else part))
                return z

            return hook

        with ExitStack() as stack:
            for (layer, head), vector in zip(heads, vectors, strict=True):
                stack.enter_context(self.layers[layer].self_attn.o_proj.register_forward_pre_hook(edit(head, vector)))
            yield

    def greedy(self, text, steps, ends=(1,)):
        ids, reply = self.ids(text), []
        for _ in range(steps):
            token = int(self.model(torch.tensor([ids + reply]), use_cache=False).logits[0, -1].argmax())
            if token in ends:
                break
            reply.append(token)
        return reply
