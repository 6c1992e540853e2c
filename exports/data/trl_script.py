# The script that the export for transformers writes, from its first import on. The export gives
# each constant the plan's value, and keeps lines between "#: if NAME" and "#: end" if NAME holds.
# ruff: noqa: I001
# fmt: off
import argparse
import os
import time
from typing import Any

#: if fsdp
import accelerate
#: end
#: if sharded_nf4
import bitsandbytes
#: end
import datasets
#: if adapters
import peft
#: end
import torch
import transformers
import trl

MODEL: str | None = None
LOADER = transformers.AutoModelForCausalLM
CONFIG = trl.SFTConfig
#: if chunked_loss
TRAINER = trl.SFTTrainer
#: end
DTYPE = torch.bfloat16
#: if reference_copy
REFERENCE_DTYPE = torch.bfloat16
#: end
ATTENTION = "sdpa"
#: if quantises
QUANTISATION: dict[str, Any] = {}
#: end
#: if adapters
ADAPTERS: dict[str, Any] = {}
#: end
#: if casts_adapters
ADAPTER_DTYPE = torch.float32
#: end
ARGUMENTS: dict[str, Any] = {}
#: if stock_loss


class StockLossTrainer(trl.SFTTrainer):
    """The plan has transformers' loss on the whole logits, where TRL would take them in chunks."""

    compute_loss = transformers.Trainer.compute_loss


TRAINER = StockLossTrainer
#: end
#: if muon


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon for the layers' matrices, and AdamW for the rest, at one learning rate."""

    def __init__(self, model: Any, lr: float, weight_decay: float) -> None:
        ends = (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
        tables = [each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)]
        outside = {id(each) for each in (*ends, *tables)}
        matrices, rest = [], []
        for each in model.parameters():
            if each.requires_grad:
                (matrices if each.ndim == 2 and id(each) not in outside else rest).append(each)
        rates = {"lr": lr, "weight_decay": weight_decay}
        self.parts = [torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **rates)]
        if rest:
            self.parts.append(torch.optim.AdamW(rest, fused=True, **rates))
        super().__init__([part.param_groups[0] for part in self.parts], rates)

    def step(self, closure: None = None) -> None:
        for part, group in zip(self.parts, self.param_groups, strict=True):
            # Loading a checkpoint replaces both of these.
            part.param_groups, part.state = [group], self.state
            part.step()
#: end


class StepClock(transformers.TrainerCallback):
    """Gives each entry of trainer_state.json the time so far, which `tp-plan compare` reads."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.monotonic()

    def on_log(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        if "loss" in state.log_history[-1]:
            state.log_history[-1].setdefault("train_runtime", time.monotonic() - self.start)


def parse_command_line() -> tuple[Any, argparse.Namespace]:
    """Every training argument is a flag too, such as --learning_rate or --output_dir."""
    parser = transformers.HfArgumentParser(CONFIG)
    parser.add_argument("--model", default=MODEL, required=not MODEL, help="A folder or Hub id")
    parser.add_argument("--data", required=True, help="A file, a folder or a Hub id")
    parser.add_argument("--split", default="train")
    parser.add_argument("--attention", default=ATTENTION)
    parser.set_defaults(**ARGUMENTS, use_cpu=not torch.cuda.is_available())
    return parser.parse_args_into_dataclasses()


def load_data(name: str, split: str) -> datasets.Dataset:
    if not os.path.isfile(name):
        return datasets.load_dataset(name, split=split)
    suffix = name.removesuffix(".gz").rpartition(".")[2]
    reader = {"jsonl": "json", "txt": "text"}.get(suffix, suffix)
    if reader not in ("json", "text", "csv", "parquet", "arrow"):
        raise SystemExit(f"--data: {name} must be a .jsonl, .json, .txt, .csv or .parquet file")
    return datasets.load_dataset(reader, data_files=name, split=split)


def load_model(options: argparse.Namespace, dtype: torch.dtype) -> transformers.PreTrainedModel:
    #: if sharded_nf4
    device = "cpu"
    #: end
    #: if loads_on_device
    device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    #: end
    model = LOADER.from_pretrained(
        options.model,
        dtype=dtype,
        attn_implementation=options.attention,
        use_kernels=False,
        #: if quantises
        quantization_config=transformers.BitsAndBytesConfig(**QUANTISATION),
        #: end
        #: if quantised
        device_map={"": device},
        #: end
    )
    #: if needs_quantised_checkpoint
    if not getattr(model, "is_quantized", False):
        raise SystemExit(f"--model: the plan is for a quantised checkpoint, unlike {options.model}")
    #: end
    #: if sharded_nf4
    if model.config.quantization_config.bnb_4bit_quant_storage != dtype:
        raise SystemExit(f"--model: FSDP cannot shard {options.model}; take the 16-bit checkpoint")
    #: end
    #: if kbit_upcast
    peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    #: end
    #: if freezes_towers
    # Text does not reach the towers for images and sound.
    model.requires_grad_(False)
    model.get_decoder().requires_grad_(True)
    model.get_output_embeddings().requires_grad_(True)
    #: end
    return model
#: if fsdp


def final_norm(model: transformers.PreTrainedModel) -> torch.nn.Module | None:
    norms = [each for each in model.get_decoder().children() if "Norm" in type(each).__name__]
    return norms[-1] if norms else None
#: end


def make_trainer() -> transformers.Trainer:
    arguments, options = parse_command_line()
    #: if fsdp
    # TRL never calls the head, so FSDP must gather it together with the final norm. accelerate
    # would not find that norm beside adapters or towers.
    accelerate.utils.fsdp_utils._find_final_norm = final_norm
    # For a trial without GPUs, where accelerate would not shard and memory cannot be pinned.
    if arguments.use_cpu:
        arguments.distributed_state.distributed_type = accelerate.DistributedType.MULTI_GPU
        torch.Tensor.pin_memory = lambda tensor: tensor
    #: end
    #: if sharded_nf4
    # The model may not fit one GPU. So each matrix is quantised there, and waits on the host.
    quantise = bitsandbytes.nn.Params4bit._quantize
    bitsandbytes.nn.Params4bit._quantize = lambda own, _: quantise(own, arguments.device).cpu()
    #: end
    data = load_data(options.data, options.split)
    trainer = TRAINER(
        model=load_model(options, DTYPE),
        #: if reference_copy
        ref_model=load_model(options, REFERENCE_DTYPE).requires_grad_(False),
        #: end
        args=arguments,
        callbacks=[StepClock()],
        train_dataset=data,
        processing_class=transformers.AutoTokenizer.from_pretrained(options.model),
        #: if adapters
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **ADAPTERS),
        #: end
    )
    #: if casts_adapters
    # PEFT and TRL would choose the adapters' type by that of the frozen weights.
    for each in trainer.model.parameters():
        if each.requires_grad:
            each.data = each.data.to(ADAPTER_DTYPE)
    #: end
    #: if autocasts_adapters
    # PEFT would widen each adapter's input to fp32, only for autocast to narrow it again.
    for module in trainer.model.modules():
        if isinstance(module, peft.tuners.lora.Linear):
            module.cast_input_dtype_enabled = False
    #: end
    #: if muon
    trainer.optimizer = MuonWithAdamW(
        trainer.model, arguments.learning_rate, arguments.weight_decay
    )
    #: end
    #: if pads
    collate = trainer.data_collator

    def collate_unmasked(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        # No token attends to the padding after it, and a mask would cost length squared bytes.
        batch = collate(rows)
        batch["attention_mask"].fill_(1)
        return batch

    trainer.data_collator = collate_unmasked
    #: end
    return trainer


if __name__ == "__main__":
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    trainer = make_trainer()
    trainer.train(trainer.args.resume_from_checkpoint)
    trainer.save_model()
    trainer.save_state()
    trainer.accelerator.wait_for_everyone()  # Only rank 0 saves, and the others must not end first.
    trainer.accelerator.end_training()
