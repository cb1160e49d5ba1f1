"""Validation and Hugging Face checkpoints, on real ranks and against the real `transformers`."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F

from tests.helpers import DEBUG_MODEL, run_suite
from torchtitan_lite.core.errors import UsageError
from torchtitan_lite.trainer.config import load_job_config
from torchtitan_lite.trainer.corpus import BUILTIN_VALIDATION_TEXT
from torchtitan_lite.trainer.data import windows
from torchtitan_lite.trainer.flavors import FLAVORS
from torchtitan_lite.trainer.model.llama import Llama, rope_table
from torchtitan_lite.trainer.options import Model
from torchtitan_lite.trainer.validate import check_job

transformers = pytest.importorskip("transformers")

SUITE = f"""
[suite]
config = '{DEBUG_MODEL}'
ngpu = 2
args = ["--training.steps 2"]

[[test]]
name = "plain"
overrides = ["--model.dropout 0.1 --checkpoint.enable --checkpoint.last_save_model_only"]

[[test]]
name = "validated"
overrides = [
    "--model.dropout 0.1 --checkpoint.enable --checkpoint.last_save_in_hf",
    "--validation.enable --validation.freq 1",
]

[[test]]
name = "from_transformers"
overrides = ["--checkpoint.initial_load_path pretrained --parallelism.tensor_parallel_degree 2"]
"""
HELD_OUT = windows(BUILTIN_VALIDATION_TEXT.read_bytes(), 64).long()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=8, num_attention_heads=8,
        num_key_value_heads=4, rms_norm_eps=1e-5,
    )  # fmt: skip
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "pretrained", max_shard_size="300KB")
    run = run_suite(folder, SUITE, "--keep", "all")
    assert [test.reason for test in run.result.tests if test.status != "passed"] == []
    return run


@pytest.fixture(scope="module")
def their_logits(run):
    model = transformers.AutoModelForCausalLM.from_pretrained(run.out / "validated" / "checkpoint" / "step-2")
    assert isinstance(model, transformers.LlamaForCausalLM)
    with torch.no_grad():
        return model(HELD_OUT[:, :-1]).logits


def test_validation_leaves_training_bit_for_bit_unchanged(run):
    plain, validated = ([(step.loss, step.grad_norm) for step in run[name].steps] for name in ("plain", "validated"))
    assert plain == validated


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_transformers_computes_our_logits_from_the_export(run, their_logits):
    ours = Llama(Model(), range(8), rope_table(torch.arange(64), FLAVORS["debugmodel"]))
    dcp.load(ours.state_dict(), checkpoint_id=run.out / "plain" / "checkpoint" / "step-2")
    torch.testing.assert_close(their_logits, ours(HELD_OUT[:, :-1]), rtol=0, atol=2e-5)


def test_the_validation_loss_is_the_mean_over_samples_that_do_not_divide_evenly(run, their_logits):
    assert len(HELD_OUT) % 2
    expected = F.cross_entropy(their_logits.flatten(0, 1), HELD_OUT[:, 1:].flatten())
    assert run["validated"].steps[-1].metrics["validation_loss"] == pytest.approx(expected.item(), rel=1e-6)


def test_a_folder_that_transformers_saved_is_started_from(run):
    assert run.check("from_transformers", "feature:initial_load").passed
    assert run.check("from_transformers", "matches").passed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_theta": 5e5}}, "rope_theta is 500000.0, not 10000.0"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rope_scaling is"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings is True"),
    ],
)
def test_a_folder_of_another_model_is_refused_before_launch(run, tmp_path, change, message):
    folder = shutil.copytree(run.out.parent / "pretrained", tmp_path / "other")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(UsageError, match=message):
        check_job(load_job_config(["--checkpoint.initial_load_path", str(folder)]), 1)
