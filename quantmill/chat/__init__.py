"""Decoders with a KV cache, from a checkpoint or an export folder to block-wise weights in a folder that chats."""
