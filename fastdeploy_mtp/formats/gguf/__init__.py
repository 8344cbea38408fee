"""Presents a GGUF file as transformers would have saved the model.

The `gguf` package is slow to import, so `files` and `tensor` can be imported without it.
"""
