"""Distillation, from a teacher or from its stored logits."""
