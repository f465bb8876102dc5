"""Convert a model for llama.cpp and Ollama, and check that it still behaves alike."""
