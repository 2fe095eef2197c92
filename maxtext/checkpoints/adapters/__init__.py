"""Reads and writes LoRA adapters apart from their base: as PEFT folders, or in our checkpoints."""
