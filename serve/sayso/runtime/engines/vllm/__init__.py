"""The engine that runs vLLM as child processes."""
