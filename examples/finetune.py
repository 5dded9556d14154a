"""Fine-tunes distilgpt2 with AdamW on the language reference that comes with Python."""

import argparse
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

import gossip_mpi as gm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--save", help="a folder for the result")
args = parser.parse_args()

gm.init()
rank, size, device = gm.rank(), gm.size(), gm.device()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
texts = tokens.unfold(0, 64, 64).to(device)
held_out, texts = texts[:8], texts[8:]
loader = DataLoader(texts, batch_size=2, sampler=DistributedSampler(texts, size, rank))

model = pretrained = AutoModelForCausalLM.from_pretrained(args.model).to(device)
with torch.no_grad():
    before = pretrained(held_out, labels=held_out).loss
optimizer = torch.optim.AdamW(model.train().parameters(), lr=5e-5)
optimizer = gm.optim.AdaptWithCombine(optimizer, topology="one-peer-exponential", match_rate=True)

for _, batch in zip(range(args.steps), loader, strict=False):
    optimizer.zero_grad()
    model(batch, labels=batch).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

with torch.no_grad(), gm.averaged(model):
    if rank == 0:
        after = pretrained.eval()(held_out, labels=held_out).loss
        print(f"Held-out loss: {before:.3f} before, {after:.3f} after")
        if args.save:
            pretrained.save_pretrained(args.save)
