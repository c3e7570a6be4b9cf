"""The history store: blocks of the KV cache in /cache, where they outlive the server. It needs no vLLM."""
