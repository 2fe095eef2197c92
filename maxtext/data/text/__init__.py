"""From text to tokens: tokenizers, chat templates, conversations and traces."""
