"""Trains SetFit on one file of rows, and prints its accuracy on another. It runs apart, with SetFit on its path."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

model, *files = sys.argv[1:]
train, test = (Dataset.from_list(list(map(json.loads, Path(file).read_text().splitlines()))) for file in files)
arguments = TrainingArguments(num_epochs=1, num_iterations=5, save_strategy="no", report_to="none")
trainer = Trainer(SetFitModel.from_pretrained(model), arguments, train_dataset=train)
trainer.train()
answers = trainer.model.predict(list(test["text"]))
print(sum(map(str.__eq__, map(str, answers), test["label"])) / len(test))
