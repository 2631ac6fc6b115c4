"""The local backend: prefill, a KV cache, the compiled decode loop, and scoring."""
