"""transformers trainings for `differential`: one for each argument, model family and kind of Trainer."""

import copy
import dataclasses

import datasets
import peft
import tokenizers
import torch
import transformers
from transformers import conversion_mapping
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from flytekitplugins.pytorch import get_world, output_folder

from .differential import drop_volatile_values, hash_weights, record_event

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
EVALUATIONS = {"eval_strategy": "steps", "eval_steps": 3}
SAVES = EVALUATIONS | {"save_strategy": "steps", "save_steps": 3}
BEST = SAVES | {"load_best_model_at_end": True, "greater_is_better": True}  # The first evaluation is the best.
WORKERS = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "fork"}
METRICS = EVALUATIONS | {"compute_metrics": lambda result, **_: {"mean": float(result.predictions.mean())}}
SCHEDULE_SETTINGS = {
    "cosine_with_min_lr": {"lr_scheduler_kwargs": {"min_lr": 0.001}},
    "cosine_warmup_with_min_lr": {"lr_scheduler_kwargs": {"min_lr": 0.001}, "warmup_steps": 2},
    "warmup_stable_decay": {"lr_scheduler_kwargs": {"num_decay_steps": 5}},
    "reduce_lr_on_plateau": EVALUATIONS | {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}},
    "greedy": EVALUATIONS | {"lr_scheduler_kwargs": {"patience": 0}},
}
# The others need another library or device.
OPTIMIZERS = [
    "adamw_torch",
    "adamw_torch_fused",
    "adafactor",
    "sgd",
    "adagrad",
    "rmsprop",
    "adamw_torch_8bit",
    "adamw_torch_4bit",
]

# Each is tried with its value, and with the settings that it needs to have an effect.
ARGUMENT_VALUES = {
    "accelerator_config": {"use_seedable_sampler": False},
    "activation_checkpointing": True,
    "activation_checkpointing_kwargs": ({"use_reentrant": False}, {"activation_checkpointing": True}),
    "adam_beta1": 0.5,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-3,
    "auto_find_batch_size": (True, {"per_device_train_batch_size": 6}),
    "average_tokens_across_devices": False,
    "batch_eval_metrics": (True, METRICS | {"compute_metrics": lambda result, compute_result: {"constant": 1}}),
    "bf16": True,
    "bf16_full_eval": (True, EVALUATIONS),
    "data_seed": 3,
    "dataloader_drop_last": (True, {"row_count": 18}),
    "dataloader_in_order": (False, WORKERS),
    "dataloader_multiprocessing_context": ("fork", WORKERS),
    "dataloader_num_workers": (2, WORKERS),
    "dataloader_persistent_workers": (True, WORKERS | EVALUATIONS),
    "dataloader_pin_memory": False,
    "dataloader_prefetch_factor": (3, WORKERS),
    "ddp_broadcast_buffers": False,
    "ddp_bucket_cap_mb": 1,
    "ddp_find_unused_parameters": True,
    "ddp_static_graph": True,
    "debug": "underflow_overflow",
    "disable_tqdm": False,
    "enable_jit_checkpoint": True,
    "eval_accumulation_steps": (1, METRICS),
    "eval_delay": (5, EVALUATIONS),
    "eval_do_concat_batches": (False, EVALUATIONS),
    "eval_on_start": (True, EVALUATIONS),
    "eval_steps": (0.25, EVALUATIONS),
    "eval_strategy": "epoch",
    "eval_use_gather_object": True,  # With an evaluation, the plain Trainer fails on it.
    "full_determinism": True,
    "gradient_accumulation_steps": (3, {"num_train_epochs": 5}),
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": ({"use_reentrant": False}, {"gradient_checkpointing": True}),
    "greater_is_better": (False, BEST),
    "ignore_data_skip": True,
    "include_for_metrics": (["loss"], METRICS),
    "include_num_input_tokens_seen": "all",
    "label_names": (["labels"], EVALUATIONS),
    "label_smoothing_factor": 0.1,
    "learning_rate": 0.1,
    "length_column_name": ("size", {"train_sampling_strategy": "group_by_length"}),
    "load_best_model_at_end": (True, BEST),
    "logging_first_step": True,
    "logging_nan_inf_filter": False,
    "logging_steps": 1,
    "logging_strategy": "epoch",
    "lr_scheduler_kwargs": ({"num_cycles": 2}, {"lr_scheduler_type": "cosine"}),
    "max_grad_norm": 0.01,
    "max_steps": 10,
    "metric_for_best_model": ("mean", METRICS | BEST),
    "neftune_noise_alpha": 5.0,
    "num_train_epochs": 2.5,
    "optim_args": ("momentum=0.9", {"optim": "sgd"}),
    "per_device_eval_batch_size": (2, EVALUATIONS),
    "per_device_train_batch_size": 3,
    "prediction_loss_only": (True, METRICS),
    "remove_unused_columns": False,
    "restore_callback_states_from_checkpoint": True,
    "save_on_each_node": (True, SAVES),
    "save_only_model": (True, SAVES),
    "save_steps": (4, SAVES),
    "save_strategy": ("best", EVALUATIONS | {"metric_for_best_model": "loss"}),
    "save_total_limit": (1, BEST),
    "seed": 7,
    "skip_memory_metrics": False,
    "torch_compile": (True, {"torch_compile_backend": "eager"}),
    "torch_empty_cache_steps": 2,
    "use_cache": True,
    "warmup_steps": 5,
    "weight_decay": 0.1,
}
UNVARIED_ARGUMENTS = {
    *("output_dir", "use_cpu", "torch_compile_backend"),  # Other entries set them.
    # They need a GPU or another library.
    *[
        "fp16",
        "fp16_full_eval",
        "tf32",
        "use_liger_kernel",
        "liger_kernel_config",
        "optim_target_modules",
        "torch_compile_mode",
    ],
    *["fsdp", "fsdp_config", "deepspeed", "parallelism_config"],
    # They do not affect the training.
    *[
        "log_on_each_node",
        "log_level",
        "log_level_replica",
        "report_to",
        "run_name",
        "project",
        "ddp_backend",
        "ddp_timeout",
    ],
    *["do_train", "do_eval", "do_predict", "resume_from_checkpoint", "local_rank", "push_to_hub"],
    *(
        item.name
        for item in dataclasses.fields(transformers.TrainingArguments)
        if item.name.startswith(("hub_", "trackio_"))
    ),
}


def make_argument_options(name, value):
    value, other_options = value if isinstance(value, tuple) else (value, {})
    return other_options | {name: value}


# By the argument's name. Text after a colon names a variant.
ARGUMENTS = {name: make_argument_options(name, value) for name, value in ARGUMENT_VALUES.items()}
ARGUMENTS |= {f"optim: {name}": {"optim": name} for name in OPTIMIZERS}
ARGUMENTS |= {
    f"lr_scheduler_type: {item.value}": {"lr_scheduler_type": item.value, **SCHEDULE_SETTINGS.get(item.value, {})}
    for item in transformers.SchedulerType
}
ARGUMENTS |= {
    f"train_sampling_strategy: {name}": {"train_sampling_strategy": name} for name in ("sequential", "group_by_length")
}
ARGUMENTS |= {
    "save_strategy: epoch": {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 2},
    "accelerator_config: split": {"accelerator_config": {"split_batches": True}},
    "accelerator_config: dispatch": {"accelerator_config": {"dispatch_batches": True}},
}


class Schedule(transformers.TrainerCallback):
    """It keeps state in attributes, and changes the training at each epoch's start."""

    def __init__(self):
        self.losses = []

    def on_epoch_begin(self, args, state, control, model, optimizer, **_):
        record_event("epoch", state.epoch, state.global_step, self.losses, torch.rand(1))
        model.model.layers[0].self_attn.attention_dropout *= 1.2
        model.lm_head.weight.data *= 0.9
        model.model.norm.requires_grad_(state.epoch != 1)

    def on_log(self, args, state, control, logs, **_):
        self.losses.append(logs.get("loss"))


class AveragingTrainer(transformers.Trainer):
    def __init__(self, model, *args, **kwargs):
        super().__init__(model, *args, **kwargs)
        self.teacher, self.call_count = copy.deepcopy(model.lm_head).requires_grad_(False), 0

    def compute_loss(self, model, *args, **kwargs):
        self.teacher.weight.lerp_(self.model.lm_head.weight.detach(), 0.1)
        self.call_count += 1
        distance = (self.teacher.weight - self.model.lm_head.weight).square().sum()
        return super().compute_loss(model, *args, **kwargs) + distance * self.call_count


def make_stream(rows):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=2)


def mask_tokens(rows):
    batch = transformers.default_data_collator(rows)
    return batch | {"input_ids": batch["input_ids"] * (torch.rand(batch["input_ids"].shape) > 0.3)}


STREAM = {"max_steps": 12, "convert_rows": make_stream}
OTHERS = {
    "adapter": {"is_adapter": True},
    "early stopping": BEST | {"make_callback": lambda: transformers.EarlyStoppingCallback(2)},
    "callback": {"make_callback": Schedule},
    "subclass": {"base_class": AveragingTrainer},
    "model_init": {"uses_model_init": True},
    "stream": STREAM,
    "stream of each rank": STREAM | {"accelerator_config": {"dispatch_batches": False}},
    "stream with accumulation": STREAM | {"gradient_accumulation_steps": 3},
    "stream with a partial batch": STREAM | {"row_count": 15},
    "stream with a random collator": STREAM | {"data_collator": mask_tokens},
    "shuffled stream": STREAM | {"convert_rows": lambda rows: make_stream(rows).shuffle(0, buffer_size=5)},
}
CONFIGURATIONS = ARGUMENTS | OTHERS


def make_language_model(is_adapter=False):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, attention_dropout=0.2))
    if is_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        model.get_input_embeddings().requires_grad_(True)
    return model


def make_rows(row_count=16):
    tokens = torch.randint(4, 64, (row_count * get_world().world_size, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens.tolist()]


def make_arguments(arguments_class=transformers.TrainingArguments, **options):
    defaults = {"per_device_train_batch_size": 4, "learning_rate": 0.01, "logging_steps": 5, "save_strategy": "no"}
    defaults |= {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "num_train_epochs": 3}
    return arguments_class(str(output_folder()), **defaults | options)


def add_recording(base_class):
    class Trainer(base_class):
        def training_step(self, model, inputs, *args):
            tokens = next(value for name, value in inputs.items() if name.endswith("input_ids"))
            if self.args.auto_find_batch_size and len(tokens) > 4:
                raise RuntimeError("CUDA out of memory.")
            loss = super().training_step(model, inputs, *args)
            record_event("step", self.state.global_step, tokens[:, 1], self.optimizer.param_groups[0]["lr"], loss)
            return loss

    return Trainer


def run_trainer(trainer):
    try:
        result = trainer.train()
    finally:
        torch.use_deterministic_algorithms(False)
    return {
        "result": [result.global_step, drop_volatile_values(result.metrics)],
        "history": list(map(drop_volatile_values, trainer.state.log_history)),
        "weights": hash_weights(trainer.model.state_dict()),
    }


def train(name, wrap):
    transformers.set_seed(0)
    options = dict(CONFIGURATIONS[name])
    rows = options.pop("convert_rows", list)(make_rows(options.pop("row_count", 16)))
    parts = {"model": make_language_model(options.pop("is_adapter", False))}
    parts = {"model_init": lambda: make_language_model()} if options.pop("uses_model_init", False) else parts
    parts |= {part: options.pop(part, None) for part in ("compute_metrics", "data_collator")}
    parts["callbacks"] = [options.pop("make_callback", transformers.TrainerCallback)()]
    trainer_class = add_recording(options.pop("base_class", transformers.Trainer))
    trainer = trainer_class(**parts, args=make_arguments(**options), train_dataset=rows, eval_dataset=make_rows(4))
    return run_trainer(wrap(trainer))


def list_converted_families():
    """Return the language models whose weights `save_pretrained` renames or reshapes."""
    return [
        family
        for family, class_name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if any(map(conversion_mapping.get_checkpoint_conversion_mapping, (family, class_name)))
    ]


FAMILY_SIZES = SIZES | {"hidden_size": 32, "num_hidden_layers": 2, "head_dim": 16, "max_position_embeddings": 32}
for size, names in {
    0: "pad_token_id bos_token_id eos_token_id num_kv_shared_layers",
    1: "n_group topk_group first_k_dense_replace n_shared_experts num_layers zero_expert_num",
    2: "num_experts_per_tok moe_k moe_topk mamba_n_heads",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size "
    "expert_ffn_hidden_size kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim",
    64: "vocab_size_per_layer_input",
}.items():
    FAMILY_SIZES |= dict.fromkeys(names.split(), size)


FAMILY_SETTINGS = {
    "bailing_hybrid": {
        "n_group": 2,
        "num_experts": 8,
        "num_local_experts": 8,
        "linear_head_dim": 16,
        "linear_num_heads": 2,
    },
    "kimi_linear": {"num_experts_per_token": 2, "num_experts_per_tok": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
}


def select_small_sizes(config):
    sizes = {name: FAMILY_SIZES[name] for name in FAMILY_SIZES.keys() & config.to_dict().keys()}
    parts = {name: getattr(config, name) for name in config.sub_configs if getattr(config, name)}
    return sizes | {name: select_small_sizes(part) | {"model_type": part.model_type} for name, part in parts.items()}


def make_small_config(family):
    sizes = select_small_sizes(transformers.AutoConfig.for_model(family)) | FAMILY_SETTINGS.get(family, {})
    return transformers.AutoConfig.for_model(family, **sizes)


def train_family(family, wrap):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(make_small_config(family))
    arguments = make_arguments(max_steps=2, ddp_find_unused_parameters=True)
    return run_trainer(wrap(add_recording(transformers.Trainer)(model, arguments, train_dataset=make_rows())))


def make_tokenizer():
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<end>", *map(str, range(2, 64))])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>")


def make_texts(*column_names):
    rows = [[f" {token} {token % 7 + 2} " for token in row["input_ids"]] for row in make_rows()]
    return datasets.Dataset.from_list([dict(zip(column_names, row, strict=False)) for row in rows])


def train_with_library(name, wrap):
    transformers.set_seed(0)
    if name == "sentence-transformers":
        import sentence_transformers as library
        from sentence_transformers.sentence_transformer import losses, modules

        model = library.SentenceTransformer(modules=[modules.StaticEmbedding(make_tokenizer(), embedding_dim=8)])
        arguments = make_arguments(library.SentenceTransformerTrainingArguments, batch_sampler="no_duplicates")
        loss = losses.MultipleNegativesRankingLoss(model)
        return run_trainer(
            wrap(library.SentenceTransformerTrainer(model, arguments, make_texts("anchor", "positive"), loss=loss))
        )
    import trl

    parts = {"model": make_language_model(), "processing_class": make_tokenizer()}
    if name == "SFT":
        parts |= {"args": make_arguments(trl.SFTConfig, bf16=False), "train_dataset": make_texts("text")}
    else:
        parts |= {"args": make_arguments(trl.DPOConfig, bf16=False), "ref_model": make_language_model()}
        parts["train_dataset"] = make_texts("prompt", "chosen", "rejected")
    return run_trainer(wrap(add_recording(getattr(trl, f"{name}Trainer"))(**parts)))
