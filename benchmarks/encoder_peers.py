"""What a user who cares about speed would build: a tokenizer, an exported model on a runtime, and a head in NumPy."""

import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy
import torch
from scipy.special import softmax
from threadpoolctl import ThreadpoolController
from tokenizers import Tokenizer

from benchmarks.encoders import Task
from sayso.core.decision import Request
from sayso.core.questions import parse_questions
from sayso.operation.settings import ModelSettings
from sayso.runtime.engines import hardware
from sayso.runtime.engines.transformers.graph import openvino
from sayso.runtime.engines.transformers.padded import Padded
from sayso.runtime.engines.transformers.preparation import sample
from sayso.runtime.formats import open_checkpoint
from sayso.runtime.formats.planner import Checkpoint
from sayso.runtime.prompts import Prefix, Prompt

# ONNX Runtime reports its use to its makers unless this is set before it starts.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnxruntime.quantization import quantize_dynamic

PEERS = ("ONNX Runtime, float32", "ONNX Runtime, int8", "OpenVINO, bfloat16")
_BATCH_TOKENS = 512
_NO_PREFIX = Prefix([])

Run = Callable[[Padded], numpy.ndarray]


def build(task: Task, folder: Path) -> list[list["Peer"]]:
    """Returns each of `PEERS` in two forms: with all cores on one batch, and with a batch for each core."""
    settings = ModelSettings(model=str(task.model), calibration=task.calibration and str(task.calibration))
    checkpoint, whole, small = open_checkpoint(settings), folder / "float32.onnx", folder / "int8.onnx"
    _export(checkpoint, whole)
    quantize_dynamic(whole, small, op_types_to_quantize=["MatMul"], per_channel=True)
    runtimes, cores = (partial(_onnx, whole), partial(_onnx, small), partial(_openvino, whole)), len(hardware.cores())
    return [[Peer(task, checkpoint, each(cores // lanes, lanes), lanes) for lanes in (1, cores)] for each in runtimes]


class _Output(torch.nn.Module):
    """The model with its own head, and its last layer whole, as a plain export has it."""

    def __init__(self, network: torch.nn.Module, output: int) -> None:
        super().__init__()
        self.network, self.output = network, output

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
        return self.network(tokens, mask, marks, None)[self.output]


def _export(checkpoint: Checkpoint, file: Path) -> None:
    weights, names = checkpoint.weights, list(Padded._fields[:3])
    network = weights.encoder.load(weights.backbone, "float32", "cpu")
    for layer in network.modules():
        vars(layer).pop("forward", None)
    model = _Output(network, output=0 if checkpoint.calibration else 1).eval()
    axes = {name: {0: "rows", 1: "marks" if name == "marks" else "length"} for name in names}
    with warnings.catch_warnings(action="ignore"):
        example = sample(weights, (16, 12)).tensors("cpu")[:3]
        torch.onnx.export(model, example, file, dynamo=False, input_names=names, dynamic_axes=axes)
        # OpenVINO cannot compile the ONNX file of a DeBERTa.
        converted = openvino.convert_model(model, example_input=example, input=[(name, [-1, -1]) for name in names])
    openvino.save_model(converted, file.with_suffix(".xml"), compress_to_fp16=False)


def _inputs(batch: Padded, names: list[str]) -> dict[str, numpy.ndarray]:
    return {name: getattr(batch, name).astype(numpy.int64) for name in names}


def _onnx(file: Path, threads: int, lanes: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    names = [each.name for each in session.get_inputs()]
    return lambda batch: session.run(None, _inputs(batch, names))[0]


def _openvino(file: Path, threads: int, lanes: int) -> Run:
    settings = {"INFERENCE_PRECISION_HINT": "bf16", "INFERENCE_NUM_THREADS": threads * lanes, "NUM_STREAMS": lanes}
    compiled, own = openvino.Core().compile_model(file.with_suffix(".xml"), "CPU", settings), threading.local()
    names = [name for name in Padded._fields if any(name in each.names for each in compiled.inputs)]

    def run(batch: Padded) -> numpy.ndarray:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        if threading.current_thread() is threading.main_thread():
            return own.request.infer(_inputs(batch, names))[0]
        # Only such a call goes to whichever stream is free.
        own.request.start_async(_inputs(batch, names))
        own.request.wait()
        return own.request.get_output_tensor(0).data.copy()

    return run


class Peer:
    """It tokenizes only the states, and puts them into prompts whose other tokens it knows."""

    def __init__(self, task: Task, checkpoint: Checkpoint, run: Run, lanes: int) -> None:
        self._run, self._lanes, self._threads = run, lanes, ThreadPoolExecutor(lanes)
        self._padding, self._blas = checkpoint.weights.backbone.padding, ThreadpoolController()
        [file] = task.model.glob("**/tokenizer.json")
        self._tokenizer = Tokenizer.from_file(str(file))
        self._tokenizer.no_padding()
        self._plans, longer = (checkpoint.plans(_request(task, state)) for state in ("a", "a a"))
        prompts = ([prompt for plan in plans for prompt in plan.prompts] for plans in (self._plans, longer))
        self._frames = list(map(_frame, *prompts))
        self._fit = checkpoint.calibration.file.fits[0] if checkpoint.calibration else None
        self._head = self._fit and (self._fit.head.matrix().T, numpy.float32(self._fit.head.intercepts))

    def __call__(self, states: list[str]) -> list[numpy.ndarray]:
        """Returns each question's probabilities, with a row for each state."""
        if len(states) == 1:
            return self._answer([self._tokenizer.encode(states[0], add_special_tokens=False).ids])
        # A product of many rows would leave BLAS's threads spinning against the runtime's.
        with self._blas.limit(limits=1, user_api="blas"):
            return self._answer([e.ids for e in self._tokenizer.encode_batch_fast(states, add_special_tokens=False)])

    def _answer(self, states: list[list[int]]) -> list[numpy.ndarray]:
        prompts = [frame(state) for state in states for frame in self._frames]
        batches: list[list[int]] = [[]]
        for at in sorted(range(len(prompts)), key=lambda at: len(prompts[at])):
            if len(batches[-1]) * len(prompts[at]) > _BATCH_TOKENS:
                batches.append([])
            batches[-1].append(at)
        padded = (Padded.of([prompts[at] for at in batch], self._padding) for batch in batches)
        outputs = list((self._threads.map if self._lanes > 1 and len(batches) > 1 else map)(self._run, padded))
        rows = numpy.zeros((len(prompts), max(output.shape[1] for output in outputs)), numpy.float32)
        for batch, output in zip(batches, outputs, strict=True):
            rows[batch, : output.shape[1]] = output
        if self._head:
            return [softmax((rows @ self._head[0] + self._head[1]) / self._fit.temperature, axis=1)]
        rows, found = rows.reshape(len(states), len(self._frames), -1), []
        for plan in self._plans:
            own, rows = rows[:, : len(plan.prompts)].reshape(len(states), -1), rows[:, len(plan.prompts) :]
            # A column of None is a score of zero, which is added as the last.
            if None in (columns := plan.columns):
                own, columns = numpy.pad(own, ((0, 0), (0, 1))), [-1 if at is None else at for at in columns]
            found.append(softmax(own[:, columns] / plan.scale.temperature, axis=1))
        return found


def _request(task: Task, state: str) -> Request:
    if task.query:
        return Request(task.query, parse_questions(task.asked([state])))
    return Request(state, parse_questions(task.questions))


def _frame(short: Prompt, long: Prompt) -> Callable[[list[int]], Prompt]:
    """The two prompts have states of one token and of two. A mark before the state moves with its length."""
    end = next(at for at, token in enumerate(short.tokens) if token != long.tokens[at])
    before, after = short.tokens[: end - 1], short.tokens[end:]
    moves = [(mark, later - mark) for mark, later in zip(short.marks, long.marks, strict=True)]
    return lambda state: Prompt(
        _NO_PREFIX, before + state + after, marks=tuple(mark + step * (len(state) - 1) for mark, step in moves)
    )
