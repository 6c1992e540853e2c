"""Modules to trace. Each function gives one, with arguments for a batch of four."""

import math

import torch
import transformers
from torch import nn
from torch.nn import functional as F

BATCH = 4
PUBLISHED = {}
PLAIN = {}
OWN_BACKEND = {}


def listed(table):
    return lambda function: table.setdefault(function.__name__, function)


def make(name):
    torch.manual_seed(0)
    module, args, *kwargs = (PUBLISHED | PLAIN | OWN_BACKEND)[name]()
    with torch.no_grad():  # so that no bias is zero, and no gain is one
        for each in module.parameters():
            each.add_(0.05 * torch.randn_like(each))
    return module.eval(), args, kwargs[0] if kwargs else {}


def ids(length, count=50):
    return torch.randint(1, count, (BATCH, length))


def features(*shape):
    return torch.randn(BATCH, *shape)


def padding(length):
    return torch.arange(length) < torch.tensor([[length], [length - 2], [3], [length]])


def of_config(auto, family, **keys):
    return auto.from_config(transformers.AutoConfig.for_model(family, **keys))


SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
SIZES |= {"num_hidden_layers": 3}


@listed(PUBLISHED)
def bert():
    module = of_config(transformers.AutoModel, "bert", vocab_size=50, **SIZES)
    return module, (ids(6), padding(6).long())


@listed(PUBLISHED)
def vit():
    auto = transformers.AutoModelForImageClassification
    module = of_config(auto, "vit", image_size=12, patch_size=4, num_labels=5, **SIZES)
    return module, (features(3, 12, 12),)


@listed(PUBLISHED)
def t5():
    sizes = {"d_model": 32, "d_kv": 6, "d_ff": 48, "num_heads": 4, "num_layers": 3}
    auto = transformers.AutoModelForSeq2SeqLM
    module = of_config(auto, "t5", vocab_size=50, decoder_start_token_id=0, **sizes)
    return module, (ids(7),), {"labels": ids(5)}


@listed(PUBLISHED)
def whisper():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    sizes |= {f"{kind}_token_id": 0 for kind in ("pad", "bos", "eos", "decoder_start")}
    sizes |= {"d_model": 32, "vocab_size": 50, "num_mel_bins": 6, "max_source_positions": 7}
    module = of_config(transformers.AutoModelForSpeechSeq2Seq, "whisper", **sizes)
    return module.requires_grad_(), (features(6, 14),), {"decoder_input_ids": ids(5)}


@listed(PUBLISHED)
def dit():
    import diffusers

    module = diffusers.DiTTransformer2DModel(
        4, 8, 3, 6, num_layers=3, sample_size=6, num_embeds_ada_norm=10
    )
    return module, (features(3, 6, 6), ids(1)[:, 0], ids(1, 10)[:, 0])


@listed(PUBLISHED)
def flux():
    import diffusers

    module = diffusers.FluxTransformer2DModel(
        1, 6, None, 3, 3, 8, 4, 10, 12, guidance_embeds=True, axes_dims_rope=(2, 2, 4)
    )
    places = {"img_ids": torch.randint(5, (9, 3)).float(), "txt_ids": torch.zeros(5, 3)}
    args = (features(9, 6), features(5, 10), features(12), torch.rand(BATCH))
    return module, args, places | {"guidance": torch.rand(BATCH)}


@listed(PUBLISHED)
def llama():
    auto = transformers.AutoModelForCausalLM
    return of_config(auto, "llama", vocab_size=50, num_key_value_heads=1, **SIZES), (ids(8),)


class SelfAttention(nn.Module):
    """One matrix makes the queries, keys and values, and the code names the whole widths."""

    def __init__(self, width, heads, kv_heads, is_fused):
        super().__init__()
        self.width, self.heads, self.kv_heads, self.is_fused = width, heads, kv_heads, is_fused
        self.qkv = nn.Linear(width, width + 2 * kv_heads * width // heads)
        self.out = nn.Linear(width, width)
        self.register_buffer("seen", torch.ones(16, 16).tril().view(1, 1, 16, 16))

    def forward(self, x):
        batch, tokens, width = x.size()
        size = width // self.heads
        pieces = self.qkv(x).split([width, self.kv_heads * size, self.kv_heads * size], dim=2)
        q, k, v = (each.view(batch, tokens, -1, size).transpose(1, 2) for each in pieces)
        k, v = (each.repeat_interleave(self.heads // self.kv_heads, dim=1) for each in (k, v))
        if self.is_fused:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
            y = (
                scores.masked_fill(self.seen[:, :, :tokens, :tokens] == 0, -math.inf).softmax(-1)
                @ v
            )
        return self.out(y.transpose(1, 2).contiguous().view(batch, tokens, width))


class Block(nn.Module):
    def __init__(self, width, *attention):
        super().__init__()
        self.before, self.after = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = SelfAttention(width, *attention)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.attention(self.before(x))
        return x + self.mlp(self.after(x))


class Gpt(nn.Module):
    def __init__(self, heads=4, kv_heads=4, is_fused=False, width=32):
        super().__init__()
        self.words, self.places = nn.Embedding(50, width), nn.Embedding(16, width)
        self.blocks = nn.ModuleList(Block(width, heads, kv_heads, is_fused) for _ in range(3))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 50, bias=False)
        self.words.weight = self.head.weight

    def forward(self, tokens, targets=None):
        x = self.words(tokens) + self.places(torch.arange(tokens.size(1), device=tokens.device))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        if targets is None:
            return logits
        return logits, F.cross_entropy(logits.view(-1, 50), targets.view(-1), ignore_index=0)


@listed(PUBLISHED)
def nano_gpt():
    return Gpt(), (ids(8), ids(8) * (torch.arange(8) > 1))


@listed(PLAIN)
def fused_grouped_queries():
    return Gpt(kv_heads=2, is_fused=True), (ids(8),)


@listed(PLAIN)
def fused_single_key():
    return Gpt(kv_heads=1, is_fused=True), (ids(8),)


@listed(PLAIN)
def unknown_operators():
    def forward(own, x):
        x = own.down(Clipped.apply(own.up(own.recurrence(x)[0])))
        return own.last(own.inner(x.cumsum(1)).relu())

    linears = {name: nn.Linear(8, 8) for name in ("up", "down", "inner", "last")}
    return Of(forward, recurrence=nn.GRU(5, 8, batch_first=True), **linears), (features(6, 5),)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clamp(-0.1, 0.1)

    @staticmethod
    def backward(context, gradient):
        return gradient


@listed(PLAIN)
def mlp():
    layers = [nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 8), nn.Mish(), nn.Linear(8, 1)]
    return nn.Sequential(*layers), (features(6),)


@listed(PLAIN)
def encoder_decoder():
    module = nn.Transformer(16, 4, 2, 2, 24, batch_first=True)
    masks = {"src_key_padding_mask": ~padding(7), "tgt_is_causal": True}
    masks["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(5)
    return module, (features(7, 16), features(5, 16)), masks


class Of(nn.Module):
    """Its forward is a function of itself and the arguments."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if torch.is_tensor(member) else member)

    def forward(self, *args):
        return self.function(self, *args)


@listed(PLAIN)
def learned_queries():
    def forward(own, x):
        pooled, _ = own.attention(own.queries.expand(len(x), -1, -1), *[own.embed(x)] * 2)
        return F.normalize(pooled.mean(1), dim=-1) * own.temperature.exp()

    members = {"queries": torch.randn(3, 8), "temperature": torch.tensor(0.3)}
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    return Of(forward, embed=nn.Linear(5, 8), attention=attention, **members), (features(6, 5),)


@listed(PLAIN)
def convolutions():
    layers = [
        *(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 8, (3, 2), padding="same", groups=8), nn.BatchNorm2d(8), nn.LeakyReLU()),
        *(
            nn.Conv2d(8, 6, 2, dilation=2),
            nn.ELU(),
            nn.Upsample(scale_factor=2),
            nn.AvgPool2d(3, 1),
        ),
        *(nn.ConvTranspose2d(6, 4, 3, 2, 1, 1), nn.Conv2d(4, 4, 1, 2), nn.Hardswish()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 5)),
    ]
    return nn.Sequential(*layers), (features(3, 10, 8),)


@listed(PLAIN)
def written_out():
    def forward(own, x):
        x = own.embed(x) + own.places[:, : x.shape[1]]
        mean, variance = x.mean(-1, keepdim=True), x.var(-1, unbiased=False, keepdim=True)
        gate, up = own.both((x - mean) / torch.sqrt(variance + 1e-5) * own.gain).chunk(2, -1)
        gate = 0.5 * gate * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)))
        x = x + own.down(gate * up)
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + own.last)

    linears = {"embed": nn.Linear(5, 8), "both": nn.Linear(8, 24), "down": nn.Linear(12, 8)}
    vectors = {"places": torch.randn(1, 9, 8), "gain": torch.ones(8), "last": torch.zeros(8)}
    return Of(forward, **linears, **vectors), (features(6, 5),)


@listed(PLAIN)
def rearranged():
    def forward(own, x, goal):
        x = own.first(x).view(-1, 5, 4, 6).softmax(-1).reshape(-1, 5, 6, 4).log_softmax(-1)
        x = F.pad(x.flip(1).roll(2, 2), (1, 1), value=0.5)[:, ::2]
        x = own.mix(torch.stack([x.amax(-1), x.sum(-1).sin()], 1).flatten(1, 2).mT)
        x = torch.einsum("bij,jk->bki", torch.where(x > 0, x, 0.3 * x.abs()), own.matrix)
        x[:, 0] = x[:, 1].sigmoid()
        return F.mse_loss(x, goal) + 0.5 * F.smooth_l1_loss(x, goal)

    linears = {"first": nn.Linear(3, 24), "mix": nn.Linear(6, 4)}
    return Of(forward, **linears, matrix=torch.randn(4, 2)), (features(5, 3), features(2, 6))


@listed(OWN_BACKEND)
def swin():
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 4}
    auto = transformers.AutoModelForImageClassification
    return of_config(auto, "swin", depths=[2], num_heads=[2], **sizes), (features(3, 16, 16),)


@listed(OWN_BACKEND)
def two_towers():
    def forward(own, x, y):
        for block in own.left:
            x = x + block(x)
        for block in own.right:
            y = y + block(y)
        return F.binary_cross_entropy_with_logits(x * y, torch.ones_like(x).tril())

    def tower():
        return nn.ModuleList(nn.Sequential(nn.RMSNorm(4), nn.Linear(4, 4)) for _ in range(3))

    return Of(forward, left=tower(), right=tower()), (features(3, 4), features(3, 4))


@listed(OWN_BACKEND)
def mixture():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    sizes = SIZES | experts | {"vocab_size": 50, "num_key_value_heads": 2, "norm_topk_prob": True}
    return of_config(transformers.AutoModelForCausalLM, "qwen3_moe", **sizes), (ids(8),)


def loss_of(module, args, kwargs):
    """The loss that `trace` documents, and the tensor that it reads if that is an output."""
    results = module(*args, **kwargs)
    if hasattr(results, "pooler_output"):
        return results[0].square().mean() + results[1].square().mean(), results[0]
    results = [results] if torch.is_tensor(results) else results[:]
    if scalars := [each for each in results if torch.is_tensor(each) and each.ndim == 0]:
        logits = [each for each in results if torch.is_tensor(each) and each.ndim == 3]
        return scalars[0], logits[0].flatten(0, 1) if logits else None
    output = results[0]
    tokens = kwargs.get("decoder_input_ids", args[0])
    if output.shape[:2] == tokens.shape and not tokens.is_floating_point() and output.ndim == 3:
        return F.cross_entropy(output[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()), output
    return output.square().mean(), output
