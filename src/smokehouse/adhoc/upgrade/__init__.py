"""A stack before and after a move to another vLLM. `propose` locks it; `compare` judges both."""
