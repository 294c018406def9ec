"""The one loop that generates: continuous batching, chunked prefill and batched codec decoding."""
