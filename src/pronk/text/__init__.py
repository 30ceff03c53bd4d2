"""Text in and out: tokenizers, streaming, stop strings, chat templates, infill and tool calls."""
