"""Trains a tiny public model soundly, on random data. Usage: public_models.py NAME [FAULT]

It needs transformers, diffusers and timm. `benchmarks/public_models.py` runs all of them.
"""

import sys
from functools import partial

import torch
import torch.distributed as dist
import transformers
from torch.nn import functional

name, fault = sys.argv[1], sys.argv[2] if sys.argv[2:] else None
ROWS, LENGTH, VOCABULARY = 4, 16, 64
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = TEXT | SIZE | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": fault == "cache_hides_packing"}
SEQ2SEQ = TEXT | {"d_model": 32, "decoder_start_token_id": 1}
IMAGE = SIZE | {"image_size": 16, "patch_size": 4}


def padded(left=False):
    mask = torch.arange(LENGTH) < torch.randint(6, LENGTH + 1, (ROWS, 1))
    mask = mask.flip(1) if left else mask
    return {"input_ids": torch.randint(4, VOCABULARY, mask.shape) * mask, "attention_mask": mask.long()}


def next_token(left=False):
    batch = padded(left)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch | {"labels": labels.roll(-1, 1) if fault == "shifted_twice" else labels}


def packed():
    positions = torch.cat([torch.arange(length) for length in torch.randint(4, 12, (ROWS,))])[None]
    ids = torch.randint(4, VOCABULARY, positions.shape)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


def masked():
    batch = padded()
    hidden = (torch.rand(ROWS, LENGTH) < 0.3) & batch["attention_mask"].bool()
    return batch | {
        "input_ids": batch["input_ids"].masked_fill(hidden, 3),
        "labels": batch["input_ids"].where(hidden, -100),
    }


def translation():
    return padded() | {"labels": next_token()["labels"]}


def images():
    return torch.randn(ROWS, 3, 16, 16)


def classes():
    return torch.randint(2, (ROWS,))


def from_transformers(task, kind, config, batch):
    config = transformers.AutoConfig.for_model(kind, **config)
    return getattr(transformers, f"AutoModel{task}").from_config(config), lambda model: model(**batch()).loss


def sentence_encoder():
    """Mean pooling leaves BERT's pooler unused."""

    def embed(model):
        batch = padded()
        mask = batch["attention_mask"][..., None] + (fault == "pools_padding")
        return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    def loss(model):
        first, second = embed(model).chunk(2)
        return functional.cross_entropy(first @ second.T, torch.arange(ROWS // 2))

    return transformers.BertModel(transformers.BertConfig(**TEXT, **SIZE)), loss


def from_timm(kind, **config):
    import timm

    model = timm.create_model(kind, num_classes=2, **config)
    return model, lambda model: functional.cross_entropy(model(torch.randn(ROWS, 3, 32, 32)), classes())


def from_diffusers(kind, config, conditions):
    import diffusers

    def loss(model):
        noise, steps = torch.randn(ROWS, 4, 8, 8), torch.randint(1000, (ROWS,))
        noisy = diffusers.DDPMScheduler().add_noise(torch.randn_like(noise), noise, steps)
        return functional.mse_loss(model(noisy, timestep=steps, **conditions()).sample, noise)

    return getattr(diffusers, kind)(sample_size=8, in_channels=4, out_channels=4, **config), loss


causal = partial(from_transformers, "ForCausalLM")
UNET = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1, "cross_attention_dim": 8}
UNET |= {
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
}
BART = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in [("layers", 1), ("attention_heads", 4), ("ffn_dim", 48)]
}
T5 = SEQ2SEQ | {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
MODELS = {
    "llama": partial(causal, "llama", DECODER, partial(next_token, left=True)),
    "llama_packed": partial(causal, "llama", DECODER, packed),
    "gpt2": partial(causal, "gpt2", TEXT | {"n_embd": 32, "n_layer": 2, "n_head": 4}, next_token),
    "gemma2": partial(causal, "gemma2", DECODER | {"sliding_window": 4}, next_token),
    "mamba": partial(
        causal, "mamba", TEXT | {"hidden_size": 16, "num_hidden_layers": 2}, partial(next_token, left=True)
    ),
    "bert_decoder": partial(causal, "bert", TEXT | SIZE | {"is_decoder": fault != "not_a_decoder"}, next_token),
    "mixtral": partial(causal, "mixtral", DECODER | {"output_router_logits": True}, next_token),
    "switch": partial(
        from_transformers,
        "ForSeq2SeqLM",
        "switch_transformers",
        T5
        | {
            "num_decoder_layers": 2,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
            "num_experts": 16,
            "expert_capacity": 2,
        },
        translation,
    ),
    "bert": partial(from_transformers, "ForMaskedLM", "bert", TEXT | SIZE, masked),
    "roberta": partial(
        from_transformers, "ForSequenceClassification", "roberta", TEXT | SIZE, lambda: padded() | {"labels": classes()}
    ),
    "sentence_encoder": sentence_encoder,
    "t5": partial(from_transformers, "ForSeq2SeqLM", "t5", T5, translation),
    "bart": partial(from_transformers, "ForSeq2SeqLM", "bart", SEQ2SEQ | BART, translation),
    "clip": partial(
        from_transformers,
        "",
        "clip",
        {"text_config": TEXT | SIZE, "vision_config": IMAGE, "projection_dim": 10},
        lambda: padded() | {"pixel_values": images(), "return_loss": True},
    ),
    "vit_mae": partial(
        from_transformers,
        "ForPreTraining",
        "vit_mae",
        IMAGE | {f"decoder_{key}": value for key, value in SIZE.items()},
        lambda: {"pixel_values": images()},
    ),
    "resnet": partial(from_timm, "test_resnet"),
    "swin": partial(
        from_timm,
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        embed_dim=12,
        depths=(2, 2),
        num_heads=(2, 2),
    ),
    "unet": partial(
        from_diffusers, "UNet2DConditionModel", UNET, lambda: {"encoder_hidden_states": torch.randn(ROWS, 5, 8)}
    ),
    "dit": partial(
        from_diffusers,
        "DiTTransformer2DModel",
        {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2},
        lambda: {"class_labels": classes()},
    ),
}

dist.init_process_group("gloo")
torch.manual_seed(0)
net, loss_of = MODELS[name]()
has_spare_parameters = name in ("switch", "sentence_encoder")
model = torch.nn.parallel.DistributedDataParallel(net.train(), find_unused_parameters=has_spare_parameters)
optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
torch.manual_seed(1 + dist.get_rank())
for _ in range(8):
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
