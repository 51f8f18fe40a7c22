"""transformers' `apply_rotary_pos_emb` in one launch, with its gradient in another."""
