"""llama.cpp's file format."""
