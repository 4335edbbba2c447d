"""Between a pretrained decoder and a GGUF file that llama.cpp runs."""
