"""Runs transformers' decision pipeline, in a release of transformers that has one.

It reads a list of requests by each model's folder, and prints each request's prompts and answers.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, pipeline

found = {}
for folder, requests in json.load(sys.stdin).items():
    # Given only a folder, the pipeline takes every Qwen3.5 for a JEV, and builds one of the default size.
    has_head = not Path(folder, "decision.json").exists()
    model = folder if has_head else AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    decide = pipeline("decision", model=model, tokenizer=folder, device="cpu", dtype=torch.float32)
    found[folder] = {"model": type(decide.model).__name__, "results": []}
    for request in requests:
        prompts = (inputs for inputs, _ in decide.preprocess(request)["prompts"])
        tokens = [inputs["input_ids"][0, :mark].tolist() for inputs in prompts for mark in inputs["marks"]]
        found[folder]["results"].append({"tokens": tokens, "answers": decide(request)})
print(json.dumps(found))
