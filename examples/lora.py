"""Fine-tunes distilgpt2 with LoRA on the language reference that comes with Python."""

import argparse
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, set_seed

from gossip_mpi.transformers import GossipTrainer


def ingredients(name, steps, out, **more):
    """The arguments of a Trainer. None of them is particular to gossip."""
    tokens = AutoTokenizer.from_pretrained(name)(
        "\n".join(topics.values()), verbose=False
    ).input_ids
    rows = [tokens[start : start + 64] for start in range(0, len(tokens) - 63, 64)]
    texts = [{"input_ids": row, "labels": row} for row in rows]
    held_out = texts[::100]
    del texts[::100]

    set_seed(0)
    lora = LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), lora)
    args = TrainingArguments(
        out,
        max_steps=steps,
        learning_rate=2e-3,
        per_device_train_batch_size=2,
        logging_steps=10,
        **more,
    )
    return {"model": model, "args": args, "train_dataset": texts, "eval_dataset": held_out}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out", default="results/lora", help="a folder for the adapter")
    parser.add_argument("--resume", action="store_true", help="from the last checkpoint in --out")
    given = parser.parse_args()

    trainer = GossipTrainer(**ingredients(given.model, given.steps, given.out))
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=given.resume)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.accelerator.print(f"Held-out loss: {before:.3f} before, {after:.3f} after")
