"""Wins back part of what a 2-bit table costs, by fine-tuning in quantized mode.

python examples/finetune_2bit.py stories260K.bin
"""

import argparse

import torch
from torch.nn import functional

import embpack
from embpack import ptq
from embpack.integrations.llama2c import load_checkpoint

BATCH, RATE = 16, 5e-4


def stories(model, count, length):
    """The float model's own samples: the only data that this needs."""
    start = torch.full((count, 1), model.config.bos_token_id)
    lengths = {"min_new_tokens": length, "max_new_tokens": length}
    mask = torch.ones_like(start)
    return model.generate(start, attention_mask=mask, do_sample=True, top_k=0, **lengths)


@torch.no_grad()
def loss_on(model, ids):
    return model(ids, labels=ids).loss.item()


def fine_tune(model, teacher, batches, steps):
    """Distil the float model. Gradients pass straight through the codes to the float weights."""
    optimizer = torch.optim.Adam(model.parameters(), lr=RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, total_steps=steps)
    for step in range(steps):
        if step == steps // 2:  # codes keep flipping while they train: let the rest settle on them
            model.get_input_embeddings().requires_grad_(False)
        ids = batches[step % len(batches)]
        with torch.no_grad():
            wanted = teacher(ids).logits.softmax(-1)
        loss = functional.cross_entropy(model(ids).logits.flatten(0, 1), wanted.flatten(0, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a llama2.c .bin or .pt")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--length", type=int, default=96, help="tokens in each story")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    teacher, model = load_checkpoint(options.checkpoint), load_checkpoint(options.checkpoint)
    held_out = stories(teacher, 64, options.length)
    batches = stories(teacher, (options.steps // 4 + 1) * BATCH, options.length).split(BATCH)
    print(f"float model         loss {loss_on(teacher, held_out):.3f}")

    embpack.prepare(model, "w8", bits=2, group_size=32)
    with torch.no_grad():
        for ids in batches[:4]:
            model(ids)
    ptq.set_mode(model, "quantized")
    print(f"2-bit table         loss {loss_on(model, held_out):.3f}")

    fine_tune(model, teacher, batches, options.steps)
    print(f"after fine-tuning   loss {loss_on(model, held_out):.3f}")
    print(f"converted           loss {loss_on(embpack.convert(model), held_out):.3f}")


if __name__ == "__main__":
    main()
