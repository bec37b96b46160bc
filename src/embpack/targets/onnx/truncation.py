"""Makes a long text end as the model expects, however the loader cut it.

Python's tokenizers cut a text and then add its closing tokens, such as `[SEP]`. transformers.js
adds them and then cuts, and none of its settings changes that. So the graph puts them back.
"""

from embpack.integrations.transformers.structure import outermost_models
from embpack.targets.base import ExportJob
from embpack.targets.onnx.nodes import Nodes
from embpack.tasks.encoder import TextEncoding
from embpack.tasks.interface import closing_ids


def cut_length(job: ExportJob) -> int | None:
    """How many tokens of a text the loaders keep, if the folder's first graph reads whole texts."""
    interface = job.interface
    reads_texts = isinstance(interface, TextEncoding) or interface.tag == "text2text-generation"
    if not reads_texts or job.tokenizer is None or not outermost_models(job.packed):
        return None
    return min(job.tokenizer.model_max_length, interface.task.token_limit)


def close_cut_texts(op: Nodes, job: ExportJob) -> None:
    """Ends each row of exactly `cut_length` tokens in the closing ones, as Python's already do."""
    inputs, length = {value.name: value for value in op.graph.inputs}, cut_length(job)
    if length is None or not inputs.keys() >= {"input_ids", "attention_mask"}:
        return
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    readers = list(ids.uses())
    is_cut = op("Equal", op("ReduceSum", mask, [1]), length)
    places = op("Mul", op("CumSum", mask, 1), mask)  # from 1, with padding on either side
    for back, token in enumerate(reversed(closing_ids(job.tokenizer))):
        ids = op("Where", op("And", is_cut, op("Equal", places, length - back)), token, ids)
    for node, at in readers:
        node.replace_input_with(at, ids)
