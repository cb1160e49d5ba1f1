"""An export that cannot be read gives its cause, and is not taken for an empty one."""

from contextlib import closing
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.helpers import DEBUG_MODEL
from torchtitan_lite.adapters.llama.jobs import llama_jobs
from torchtitan_lite.adapters.llama.output_files import read_output_files
from torchtitan_lite.launch.launchers import open_launcher
from torchtitan_lite.launch.tool import run_tool
from torchtitan_lite.suite import model


@pytest.fixture
def tool():
    with closing(open_launcher("warm")) as launcher:
        yield partial(run_tool, launcher)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_an_export_is_read_until_it_is_cut_short(tmp_path, tool):
    overrides = ("--checkpoint.enable_checkpoint", "--checkpoint.model_weights_only")
    [job] = llama_jobs(model.TestDefinition("export", model.Program(DEBUG_MODEL), tmp_path, (overrides,), 1), tmp_path)
    folder = job.checkpoint_folder / f"step-{job.last_step}"
    dcp.save({"weight": torch.ones(3, 2, dtype=torch.bfloat16), "note": "text"}, checkpoint_id=folder, no_dist=True)
    described = {name: (tensor.shape, tensor.dtype) for name, tensor in read_output_files(job, tool).export.items()}
    assert described == {"weight": ((3, 2), "bfloat16"), "note": ((), "object")}
    [data] = folder.glob("*.distcp")
    data.write_bytes(data.read_bytes()[:100])
    files = read_output_files(job, tool)
    assert not files.export and "Error" in files.export_error
