"""From text to tokens: tokenizers, chat templates and parallel reasoning traces."""
