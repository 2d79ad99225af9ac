"""What a field stands for, as far as its name tells: token ids, or a mask over them."""

from __future__ import annotations

from mmaptool.store.schema import FieldSpec

TOKEN_FIELDS = ("tokens", "input_ids")
MASK_FIELDS = ("loss_mask", "completion_mask", "assistant_masks", "attention_mask")  # ours, TRL's and transformers'
TOKEN_TYPES = "token_type_ids"  # which sentence of a pair each token is from
_MARK_ENDINGS = tuple(f"_{mark}" for mark in (*MASK_FIELDS, TOKEN_TYPES))
IGNORED = -100  # the label that torch's cross-entropy leaves out


def holds_tokens(spec: FieldSpec) -> bool:
    return spec.tokenizer is not None or spec.name in TOKEN_FIELDS


def marks_tokens(name: str) -> bool:
    """Tell whether a field marks each token of another, as `chosen.loss_mask` and `decoder_attention_mask` do."""
    return f"_{name}".replace(".", "_").endswith(_MARK_ENDINGS)
