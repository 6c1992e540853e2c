"""Megatron-Core's hybrid layers, with frozen indexers in compressed attention.

Megatron has no flag for that, so a launch names this module's `stack_spec` with --spec.
"""

import copy
import functools

from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
from megatron.core.transformer.experimental_attention_variant import csa


class FrozenIndexerAttention(csa.CompressedSparseAttention):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        if self.indexer is not None:
            self.indexer.requires_grad_(False)
        self.training = False

    def train(self, mode=True):
        super().train(mode)
        # The flag only selects the kernel with the indexer's loss, which saves gradients for the
        # indexer even at a weight of 0. The other kernel has the same backward pass for attention.
        self.training = False
        return self


stack_spec = copy.deepcopy(hybrid_stack_spec)
for layer in (stack_spec.submodules.csa_layer, stack_spec.submodules.csa_qk_layernorm_layer):
    parts = layer.submodules.self_attention.submodules
    parts.core_attention = functools.partial(
        FrozenIndexerAttention, **parts.core_attention.keywords
    )
