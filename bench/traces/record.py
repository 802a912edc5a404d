"""Records the device allocations of a PyTorch job, without a GPU: record.py JOB > JOB.trace

The job runs on the meta device, where tensors have sizes and lifetimes but no bytes. `+size` is an
allocation, and `-n` frees the allocation numbered n from 0. Needs torch, torchvision and transformers.
"""

import argparse
import random
import weakref

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("meta")


class Recorder(TorchDispatchMode):
    """Prints a line when an operator returns a new storage, and another when that storage dies."""

    def __init__(self):
        super().__init__()
        self.count = 0
        self.live = set()
        self.recording = True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default and args[0].device == DEVICE:
            # There is no value to read. All that these jobs ask is whether a batch is free of padding.
            return True
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device == DEVICE:
                self.follow(tensor.untyped_storage())
        return result

    def follow(self, storage):
        if storage.nbytes() == 0 or id(storage) in self.live:
            return
        print(f"+{storage.nbytes()}")
        self.live.add(id(storage))
        weakref.finalize(storage, self.freed, id(storage), self.count)
        self.count += 1

    def freed(self, key, number):
        self.live.remove(key)
        if self.recording:
            print(f"-{number}")


def fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    """CUDA's operator. The meta device would fall back to one that stores the whole matrix of scores."""
    operator = torch.ops.aten._scaled_dot_product_efficient_attention
    return operator(query, key, value, None, query.requires_grad, dropout_p, is_causal, scale=scale)[0]


def tokens(vocabulary, *shape):
    return torch.randint(vocabulary, shape)


def train(model, optimizer, steps, loss):
    for _ in range(steps):
        loss(model).backward()
        # As on a GPU, the optimizer counts its steps on the host.
        with torch.device("cpu"):
            optimizer.step()
        optimizer.zero_grad()


def adam(model):
    # CUDA's default, which makes its temporaries for all parameters at once.
    return torch.optim.AdamW(model.parameters(), foreach=True)


def vision():
    """ResNet-50 in training, on batches of 64 images whose sides change."""
    from torchvision.models import resnet50

    def loss(model):
        images = torch.randn(64, 3, random.randint(160, 448), random.randint(160, 448))
        return F.cross_entropy(model(images), tokens(1000, 64))

    model = resnet50()
    train(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=True), 30, loss)


@torch.no_grad()
def encoder():
    """BERT-large serving batches of changing size and length."""
    from transformers import BertConfig, BertModel

    config = BertConfig(
        hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
    )
    model = BertModel(config).half().eval()
    for _ in range(100):
        model(tokens(config.vocab_size, random.randint(8, 256), random.randint(16, 512)))


@torch.no_grad()
def translate():
    """An encoder-decoder of BART-large's width generating, for batches of changing size and length."""
    from transformers import BartConfig, BartForConditionalGeneration

    config = BartConfig(encoder_layers=6, decoder_layers=6)
    model = BartForConditionalGeneration(config).bfloat16().eval()
    for _ in range(6):
        batch = random.randint(32, 192)
        encoded = model.get_encoder()(tokens(config.vocab_size, batch, random.randint(64, 1024)))
        last, cache = tokens(config.vocab_size, batch, 1), None
        for _ in range(random.randint(20, 60)):
            output = model(
                encoder_outputs=encoded, decoder_input_ids=last, past_key_values=cache, use_cache=True
            )
            last, cache = output.logits.argmax(-1), output.past_key_values
        del encoded, output, cache


class Experts(nn.Module):
    """Each token goes to two of eight experts. With no data to route by, their loads are drawn at random."""

    def __init__(self, make_expert, width):
        super().__init__()
        self.router = nn.Linear(width, 8)
        self.experts = nn.ModuleList(make_expert() for _ in range(8))

    def forward(self, hidden):
        rows = hidden.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).topk(2)
        shares = [random.gammavariate(3, 1) for _ in self.experts]
        loads = [int(chosen.numel() * share / sum(shares)) for share in shares]
        loads[0] += chosen.numel() - sum(loads)
        result = torch.zeros_like(rows)
        for expert, slots in zip(self.experts, chosen.flatten().argsort().split(loads), strict=True):
            mine = slots // 2
            result.index_add_(0, mine, expert(rows[mine]) * weights.flatten()[slots, None])
        return result.view_as(hidden)


def experts():
    """A Llama with a mixture of experts in each layer, in training."""
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.models.llama.modeling_llama import LlamaMLP

    config = LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=6, num_attention_heads=16
    )
    model = LlamaForCausalLM(config)
    for layer in model.model.layers:
        layer.mlp = Experts(lambda: LlamaMLP(config), config.hidden_size)
    model.bfloat16()
    ids = tokens(config.vocab_size, 16, 1024)
    train(model, adam(model), 14, lambda model: model(ids, labels=ids).loss)


def fixed():
    """GPT-2 medium in training, on batches of one shape."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=1024, n_layer=24, n_head=16)
    model = GPT2LMHeadModel(config).bfloat16()

    def loss(model):
        ids = tokens(config.vocab_size, 8, 1024)
        return model(ids, labels=ids).loss

    train(model, adam(model), 10, loss)


def main():
    jobs = {job.__name__: job for job in (vision, encoder, translate, experts, fixed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    job = jobs[parser.parse_args().job]
    random.seed(1)
    F.scaled_dot_product_attention = fused_attention
    with DEVICE, Recorder() as recorder:
        job()
    recorder.recording = False


if __name__ == "__main__":
    main()
