"""The table of patches is complete, and a target that is gone costs only what the table says."""

import json
import os
import re
import traceback
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pageweave
import patch_targets as targets
import small_llama
from harness import CHECKOUT, NATIVE, OURS, call, notices, python
from pageweave._patches import table

SETTINGS = {
    table.ALLOCATOR: "",
    table.PINNED_COPIES: "",
    table.PINNED_CACHE: "",
    table.SHARING: "",
    table.UNSLOTH: "",
    table.SAVED_TENSORS: "offload:auto",
    table.COMPILER: "offload:auto",
    table.OVERLAP: "offload:checkpoints",
    table.CHECKPOINTS: "offload:checkpoints",
    table.LEAN: "lean:on",
    table.EVERY_MODEL: "lean:on",
    table.ATTENTION: "lean:on",
}
AT_IMPORT = (table.LATE_SETTING, table.PLUG_IN)
ROWS = [
    pytest.param(
        feature,
        patch,
        id=f"{feature.name}-{patch.target}",
        marks=[pytest.mark.once] * (patch.package in targets.STOOD_IN_FOR),
    )
    for feature in table.FEATURES
    for patch in feature.patches
    if feature not in AT_IMPORT and targets.is_installed_and_expected(patch)
]
# Nothing takes the place of these until they are used.
ONLY_PROBED = ("ops.", "eager_attention_forward", "LlamaModel.", "scaled_dot_product_attention")


def turn_on(options):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"{OURS},{options}"


def train(device, with_llama=False):
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(64, 256), *(torch.nn.Linear(256, 256) for _ in range(3))]
    model = (small_llama.base_model(32) if with_llama else torch.nn.Sequential(*layers)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    tokens = torch.arange(128).remainder(64).reshape(1, -1).to(device)
    for reentrant in (True, False):
        if with_llama:
            loss = model(input_ids=tokens, labels=tokens).loss
        else:
            hidden = model[0](tokens)
            for layer in model[1:]:
                hidden = checkpoint(layer, hidden, use_reentrant=reentrant)
            loss = hidden.square().mean()
        loss.backward()
        optimizer.step()
    tokens.cpu().pin_memory().to(device, non_blocking=True)
    return loss.item()


def run_without(name, patch):
    [feature] = [each for each in table.FEATURES if each.name == name]
    options = SETTINGS.get(feature, "offload:all")
    with_llama = options == "lean:on"
    if patch.package in targets.STOOD_IN_FOR:
        targets.stand_in_for(patch)
    with targets.taken_away(patch):
        before = targets.python_targets()
        turn_on(options)
        changed = targets.changed_since(before)
        pointers = targets.pointers_into(feature.unit) if feature.unit else 0
        try:
            train("cuda", with_llama)
        except Exception as error:
            # PyTorch itself needs some of the targets.
            place = traceback.extract_tb(error.__traceback__)[-1].filename
            assert not place.startswith(targets.PACKAGE), traceback.format_exc()
    assert train("cuda", with_llama) == pytest.approx(train("cpu", with_llama), rel=1e-4)
    return set(before), changed, pointers


@pytest.mark.parametrize(("feature", "patch"), ROWS)
def test_a_target_that_is_gone_costs_one_line_and_its_feature(feature, patch):
    (present, changed, pointers), said = call(
        run_without, feature.name, patch, conf=NATIVE, numerics=True
    )
    [line] = [each for each in said if not each.startswith("pageweave: lean on ")]
    assert f"because {patch.target} cannot be patched in {patch.package} " in line
    # A target that two features share costs the one that the other builds on.
    lost = next(
        each
        for each in table.FEATURES
        if patch in each.patches and line.startswith(f"pageweave: {each.without},")
    )
    if lost.is_divisible:
        others = {
            each for each in present & set(lost.patches) if not each.name.startswith(ONLY_PROBED)
        }
        assert others <= changed
        return
    shared = table.GENERATORS if lost == table.CHECKPOINTS else ()
    assert changed & {*lost.patches, *feature.patches} <= set(shared)
    if lost in (table.ALLOCATOR, table.OVERLAP, table.PAGING):
        assert pointers == 0


def fail_at_the_end(how):
    before = targets.python_targets()
    if how == "in C++":
        # This table exists, so every write is made. But ordinary tensors do not use it.
        [row] = [each for each in table.PAGING.patches if each.name == "c10::TensorImpl::storage"]
        targets.change_symbol(row, "_ZTVN2at16SparseTensorImplE")
    elif how == "in Python":
        from pageweave._paging import native, pointers

        watch = pointers.watch
        pointers.watch = lambda patcher: (watch(patcher), native.renamed)
    turn_on("offload:all")
    return bool(targets.changed_since(before)), bool(targets.pointers_into("offload"))


@pytest.mark.parametrize("how", ["in C++", "in Python", "not at all"])
def test_a_feature_that_fails_after_its_probes_is_undone(how):
    found, said = call(fail_at_the_end, how, conf=NATIVE)
    works = how == "not at all"
    assert found == (works, works)
    assert [line.partition(", because")[0] for line in said] == (
        [] if works else [f"pageweave: {table.PAGING.without}"]
    )


def lack_a_name_that_is_only_imported(options, module, name):
    with targets.taken_away(table.Patch(module, name)):
        before = targets.python_targets()
        turn_on(options)
        assert not targets.changed_since(before)
    assert train("cuda") == pytest.approx(train("cpu"))


@pytest.mark.parametrize(
    ("options", "module", "name"),
    [
        ("lean:on", "torch.utils.checkpoint", "_get_autocast_kwargs"),
        ("verbose:30s", "torch.cuda", "_lazy_call"),
        ("offload:auto", "torch.optim.optimizer", "register_optimizer_step_post_hook"),
    ],
)
def test_a_private_name_that_is_only_imported_costs_one_line(options, module, name):
    _, said = call(
        lack_a_name_that_is_only_imported, options, module, name, conf=NATIVE, numerics=True
    )
    # verbose prints a summary too.
    [line] = [each for each in said if " is off, because " in each]
    assert name in line


@pytest.mark.once
@pytest.mark.parametrize(
    ("folder", "feature"), [("_offload", table.SAVED_TENSORS), ("_lean", table.LEAN)]
)
def test_each_private_function_of_pytorchs_that_a_feature_calls_is_probed(folder, feature):
    source = "".join(file.read_text() for file in Path(targets.PACKAGE, folder).glob("*.py"))
    names = set(re.findall(r"\btorch\.(_C\.(?:_autograd\.|_functions\.)?_?\w+)\(", source))
    optional = {f"_C.{name}" for name in re.findall(r'hasattr\(torch._C, "(\w+)"', source)}
    assert len(names) > 5
    assert names - optional <= {patch.name for patch in feature.patches}


@pytest.mark.parametrize("first", ["PreTrainedModel", "LlamaForCausalLM"])
def test_a_module_that_is_the_first_to_import_torch_is_patched_once_it_is_whole(first):
    job = f"""
from transformers import {first}
from transformers import PreTrainedModel
print(PreTrainedModel.post_init.__code__.co_filename)
"""
    done = python("-c", job, conf=f"{OURS},lean:on,offload:all")
    assert not notices(done)
    assert done.stdout.startswith(targets.PACKAGE)


@pytest.mark.once
def test_a_program_that_does_not_use_pageweave_hears_of_no_patch():
    done = python("-c", AT_IMPORT_SCRIPTS[table.PLUG_IN] + "import torch", conf=NATIVE)
    assert not notices(done)


AT_IMPORT_SCRIPTS = {
    table.LATE_SETTING: """
from pageweave._patches import table
[row] = table.LATE_SETTING.patches
table.LATE_SETTING.patches = (row._replace(name="put_env"),)
""",
    table.PLUG_IN: """
import sys
from pageweave._imports import after_import
def rename():
    sys.modules["torch.cuda.memory"].CUDAPluggableAllocator.__init__ = lambda self, library: None
after_import("torch.cuda.memory", rename)
""",
}


@pytest.mark.once
@pytest.mark.parametrize("feature", AT_IMPORT, ids=lambda feature: feature.name)
def test_import_torch_survives_the_patches_that_it_makes(feature):
    job = "import torch; torch.empty(8, device='cuda'); print(torch.cuda.get_allocator_backend())"
    done = python("-c", AT_IMPORT_SCRIPTS[feature] + job)
    [line] = notices(done)
    assert line.startswith(f"pageweave: {feature.without}, because ")
    assert done.stdout == "pageweave\n"


def patches_outside_the_table(options):
    turn_on(options)
    train("cuda")
    train("cuda", with_llama=True)
    with pageweave.offload_activations():
        train("cuda")
    listed = {id(each) for values in targets.python_targets().values() for each in values}
    ours = targets.our_functions_in_other_modules()
    assert len(ours) > 10
    return [name for name, value in ours.items() if id(value) not in listed]


@pytest.mark.parametrize("options", ["offload:checkpoints,lean:on", "offload:all"])
def test_nothing_is_patched_that_the_table_does_not_list(options):
    assert call(patches_outside_the_table, options, conf=NATIVE, numerics=True)[0] == []


def test_doctor_probes_every_row():
    rows = json.loads(python("-m", "pageweave", "doctor", "--json").stdout)["patches"]
    listed = [(feature, patch) for feature in table.FEATURES for patch in feature.patches]
    for row, (feature, patch) in zip(rows, listed, strict=True):
        assert (row["feature"], row["target"]) == (feature.name, patch.target)
        if patch.package in targets.STOOD_IN_FOR:
            assert row["status"] == "not installed"
        elif targets.is_installed_and_expected(patch):
            assert row["status"] == "ok", row


@pytest.mark.once
def test_doctor_names_a_patch_that_fails_and_survives_a_library_that_crashes(tmp_path):
    for name, text in {
        "bitsandbytes/__init__.py": "__version__ = '0.51.0'",
        "bitsandbytes/functional.py": "def igemm(): pass",
        "unsloth/__init__.py": "import os; os.abort()",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    done = python("-m", "pageweave", "doctor", PYTHONPATH=".", cwd=tmp_path)
    text = " ".join(done.stdout.split())
    assert "Some were not checked, because importing a library crashed" in text
    assert "- offload:all ok: at::RecordFunction::runStartCallbacks," in text
    assert "CudaLauncher.__call__, bitsandbytes.functional.igemm " in text
    assert " failed: bitsandbytes.functional.batched_igemm, " in text
    assert "not checked: unsloth.kernels.utils._fast_dequantize_ctypes" in text
    assert "cannot be patched in bitsandbytes 0.51.0" in text
    assert "Fix: Install a release from 0.45 to 0.51" in text


@pytest.mark.once
def test_doctor_tries_each_unit_once_and_names_one_problem_if_none_compiles(tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text(f"#!/bin/sh\necho >> {tmp_path}/calls; exit 1")
    compiler.chmod(0o700)
    done = python(
        "-m", "pageweave", "doctor", "--json", card="card:t4", CXX=compiler, XDG_CACHE_HOME=tmp_path
    )
    [problem] = json.loads(done.stdout)["problems"]
    assert "does not compile" in problem["cause"]
    assert (tmp_path / "calls").read_text() == "\n" * 2


@pytest.mark.once
def test_the_manual_prints_the_table():
    page = (CHECKOUT / "docs" / "patches.md").read_text()
    assert python(CHECKOUT / "scripts" / "patches_page.py", "--print").stdout == page
    for feature in table.FEATURES:
        assert all(patch.name in page for patch in feature.patches)
