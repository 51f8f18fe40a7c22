"""The rotary position embedding between a model's projections and its attention, in one launch."""
