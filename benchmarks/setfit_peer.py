"""Trains SetFit on one file of rows, and prints its accuracy on another. It runs apart, with SetFit on its path."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

model, dtype, *files = sys.argv[1:]
train, test = (Dataset.from_list(list(map(json.loads, Path(file).read_text().splitlines()))) for file in files)
arguments = TrainingArguments(num_epochs=1, num_iterations=5, save_strategy="no", report_to="none")
# These are one epoch's steps. Unless it is given them, SetFit lists every pair of rows, which takes over 14 GB.
arguments.max_steps = 2 * arguments.num_iterations * len(train) // arguments.embedding_batch_size
trainer = Trainer(SetFitModel.from_pretrained(model), arguments, train_dataset=train)
if dtype == "bfloat16":
    # Sayso multiplies in it on this CPU, so the peer does too. SetFit's own `use_amp` is for float16 on a GPU.
    trainer.model.model_body.forward = torch.autocast("cpu", torch.bfloat16)(trainer.model.model_body.forward)
trainer.train()
answers = trainer.model.predict(list(test["text"]))
print(sum(map(str.__eq__, map(str, answers), test["label"])) / len(test))
