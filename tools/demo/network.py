"""The demo's shape, as transformers' DeepSeek V4, and what training it needs beyond the loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

N_VOCAB = 4096
N_EXPERTS = 8
BALANCE_RATE = 2e-3


def create() -> Any:
    """The smallest widths that every back end takes, and one layer of each kind."""
    config = DeepseekV4Config(
        vocab_size=N_VOCAB,
        hidden_size=256,
        num_hidden_layers=3,
        compress_ratios=[0, 4, 128],
        num_hash_layers=1,
        num_attention_heads=2,
        q_lora_rank=256,
        o_groups=2,
        o_lora_rank=128,
        index_n_heads=2,
        index_topk=16,
        n_routed_experts=N_EXPERTS,
        num_experts_per_tok=2,
        moe_intermediate_size=256,
        hc_sinkhorn_iters=4,
        num_nextn_predict_layers=0,
        max_position_embeddings=65536,
        rope_parameters={
            "rope_type": "yarn",
            "factor": 16.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
        },
        initializer_range=0.04,
        use_cache=False,
        experts_implementation="eager",
    )
    model = DeepseekV4ForCausalLM(config)
    with torch.no_grad():
        model.model.embed_tokens.weight.normal_(std=0.5)
        model.lm_head.weight.mul_(0.25)
        for index, layer in enumerate(model.model.layers):
            layer.self_attn.o_b_proj.weight.mul_(0.25)
            # With rotation in an eighth of a head, position is slow to learn unless it starts loud.
            layer.self_attn.kv_norm.weight[-64:] = 2.5
            for offset, connection in enumerate((layer.attn_hc, layer.ffn_hc)):
                connection.scale.fill_(0.1)
                connection.base[(2 * index + offset) % 4] = 1.0
                connection.base[8:] = 3 * torch.eye(4).flatten()
        table = model.model.layers[0].mlp.gate.tid2eid
        table.copy_(torch.rand(N_VOCAB, N_EXPERTS).topk(table.shape[1]).indices)
    return model


class Coach:
    """Choices have no gradient. So, as in DeepSeek's papers, the indexer learns to imitate the
    attention that it serves, and a bias steers the routers towards idle experts."""

    def __init__(self, model: Any) -> None:
        self.scores = self.attention = torch.empty(0)
        sparse = model.model.layers[1].self_attn
        sparse.register_forward_hook(self.keep_attention)
        sparse.compressor.indexer.register_forward_pre_hook(self.detach_inputs)
        self.scorer = sparse.compressor.indexer.scorer
        self.scorer.forward = self.score
        for layer in model.model.layers[1:]:
            layer.mlp.gate.register_forward_hook(self.balance)

    def keep_attention(self, _module: Any, _inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        self.attention = output[1].detach()

    def score(self, queries: Tensor, keys: Tensor, hidden: Tensor) -> Tensor:
        """The scorer's own formula, without its copy of the keys for each query."""
        products = torch.einsum("bshd,btd->bsht", queries, keys).relu() * self.scorer.softmax_scale
        weights = self.scorer.weights_proj(hidden) * self.scorer.weights_scaling
        self.scores = (products * weights[..., None]).sum(2)
        return self.scores

    @staticmethod
    def detach_inputs(_module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return inputs[0].detach(), inputs[1].detach(), *inputs[2:]

    @staticmethod
    def balance(router: Any, _inputs: Any, output: tuple[Tensor, Tensor, Tensor]) -> None:
        if router.training:
            load = torch.bincount(output[2].flatten(), minlength=N_EXPERTS).float()
            router.e_score_correction_bias += BALANCE_RATE * (load.mean() - load).sign()

    def indexer_loss(self) -> Tensor:
        _, n_tokens, n_rows = self.scores.shape
        target = self.attention[..., n_tokens:].sum(1)
        target = target / (target.sum(-1, keepdim=True) + 1e-9)
        positions = torch.arange(n_tokens, device=target.device)
        unseen = positions[:n_rows] >= (positions[:, None] + 1) // 4
        return -(target * self.scores.masked_fill(unseen, -1e4).log_softmax(-1)).sum(-1).mean()
