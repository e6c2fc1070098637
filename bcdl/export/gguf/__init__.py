"""A Llama-family model as a GGUF file, for llama.cpp."""
