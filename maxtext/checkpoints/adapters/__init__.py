"""LoRA's adapters as they are stored apart from their base: PEFT's folders, and our runs."""
