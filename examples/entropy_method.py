"""A method of your own: `python examples/entropy_method.py DIR`, where DIR is a packed model."""

import sys

import embpack
from embpack.evaluation import LogitsRunner, Run, register_method


@register_method("entropy", runner=LogitsRunner)
def entropy(run: Run) -> dict[str, float]:
    ids = run.encode_prompt(run.options.prompt or "The capital of France is")
    *_, last_block = run.logits(ids)  # a block holds the model's logits and the reference's
    ours, theirs = (-(x[-1].softmax(0) * x[-1].log_softmax(0)).sum() for x in last_block)
    return {"nats": float(ours), "reference": float(theirs)}


if __name__ == "__main__":
    print(embpack.evaluate(sys.argv[1], methods=["entropy"]))
