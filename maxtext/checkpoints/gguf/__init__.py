"""Writes GGUF files for llama.cpp. Importing a module here needs the `gguf` extra."""
