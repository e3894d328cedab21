import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import jagrec
from tests import dlrm, ranks
from tests.commands import python, snapshot
from tests.dlrm import PLACES, assert_alike, build, make_batch, optimizer_of
from tests.kinds import table
from tests.plans import shard
from tests.ranks import on_ranks
from tests.systems import needs_linux, needs_unix


def start(places, seed=0):
    model = build(places, seed, tables=jagrec.PartialRowWiseAdam)
    stages = [jagrec.WarmupStage(jagrec.WarmupPolicy.LINEAR, max_iters=9, value=0.1)]
    return model, jagrec.WarmupOptimizer(optimizer_of(model, torch.optim.Adam), stages, lr=0.05)


def train(places, load=None, save=None, steps=range(2)):
    """Every rank gets the same batch, so the result does not depend on their number."""
    model, optimizer = start(places, seed=steps.start)
    if load:
        jagrec.load_checkpoint(load, model, optimizer)
    for step in steps:
        dlrm.step(model, optimizer, [make_batch(step)])
    if save:
        jagrec.save_checkpoint(save, model, optimizer)
    return jagrec.full_state_dict(model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "checkpoint"
    ranks.run(2, train, ["column_wise"] * 4, None, folder)
    return folder


def test_saved_column_wise_it_resumes_under_any_plan_and_number_of_ranks(saved):
    expected, later = train(None, steps=range(4)), range(2, 4)
    for found in (
        *ranks.run(3, train, ["table_wise"] * 4, saved, None, later),
        *ranks.run(4, train, ["data_parallel"] * 4, saved, None, later),
        train(None, saved, steps=later),
    ):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert [load_file(path) for path in saved.glob("*.safetensors")][1]


@on_ranks(3)
def test_a_sharded_state_dict_works_with_torch_distributed_checkpoint_as_it_is(tmp_path):
    several = {"row_cuts": [0, 9, 30], "column_cuts": [0, 5, 10], "ranks": [[0, 0], [1, 0]]}
    model, other = build([several, *PLACES[1:]]), build([several, *PLACES[:3]], seed=1)
    dlrm.step(model, optimizer_of(model), [make_batch(0)])
    dcp.save({"model": model.state_dict(), "tables": model.fused_optimizer}, checkpoint_id=tmp_path)
    state = {"model": other.state_dict(), "tables": other.fused_optimizer}
    dcp.load(state, checkpoint_id=tmp_path)
    other.load_state_dict(state["model"])
    for module in model, other:
        dlrm.step(module, optimizer_of(module), [make_batch(1)])
    assert_alike(other, model)


def _flip_a_bit(path, at=-5):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def _edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


DAMAGE = {
    "a flipped bit": (lambda f: _flip_a_bit(f / "rank-1.1.safetensors"), "rank-1.*checksum"),
    "cut short": (lambda f: (f / "rank-1.1.safetensors").write_bytes(b"x"), "rank-1.*1 bytes"),
    "a missing rank": (lambda f: (f / "rank-1.1.safetensors").unlink(), "incomplete"),
    "no document": (lambda f: (f / "checkpoint.json").unlink(), "no checkpoint.json"),
    "edited": (lambda f: _edit(f / "checkpoint.json", "[0, 5]", "[0, 0]"), "edited"),
    "newer": (lambda f: _edit(f / "checkpoint.json", 'version": 1', 'version": 2'), "Upgrade"),
    "not there": (shutil.rmtree, "does not exist"),
}


def refuses(folder, message, places=PLACES):
    model, optimizer = start(places)
    before = jagrec.full_state_dict(model)
    with pytest.raises(ValueError, match=message):
        jagrec.load_checkpoint(folder, model, optimizer)
    torch.testing.assert_close(jagrec.full_state_dict(model), before, rtol=0, atol=0)
    assert not any(state["step"] for state in optimizer.state.values())


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_raises_on_all_ranks_and_changes_nothing(tmp_path, saved, damage):
    folder = shutil.copytree(saved, tmp_path / "checkpoint")
    DAMAGE[damage][0](folder)
    ranks.run(3, refuses, folder, DAMAGE[damage][1])
    refuses(folder, DAMAGE[damage][1], places=None)


def test_a_checkpoint_of_another_model_or_optimizer_is_refused(tmp_path):
    def fused(rows=5, name="t", kind=torch.optim.Adagrad):
        return jagrec.FusedEmbeddingBagCollection([table("", rows, 3, name)], kind, {})

    jagrec.save_checkpoint(tmp_path, fused())
    for model, message in [
        (fused(rows=6), r"shape \[6, 3\], and in .* \[5, 3\]"),
        (fused(name="u"), "another model"),
        (fused(kind=jagrec.RowWiseAdagrad), "trained by RowWiseAdagrad, and in .* by Adagrad"),
        (fused(kind=torch.optim.SGD), "optimizer that it was saved with"),
    ]:
        with pytest.raises(ValueError, match=message):
            jagrec.load_checkpoint(tmp_path, model)


def test_plain_and_fused_collections_load_each_others_checkpoints(tmp_path):
    configs, features = (
        [table("", 2, 3, "t")],
        jagrec.KeyedJaggedTensor(["t"], torch.arange(2), lengths=torch.tensor([2])),
    )
    fused = jagrec.FusedEmbeddingBagCollection(configs, torch.optim.Adam, {"lr": 0.3})
    plain = jagrec.EmbeddingBagCollection(configs)
    adam = torch.optim.Adam(plain.parameters())
    fused(features).values().square().sum().backward()
    jagrec.save_checkpoint(tmp_path, fused)
    jagrec.load_checkpoint(tmp_path, plain, adam)
    for module in fused, plain:
        module(features).values().square().sum().backward()
    adam.step()
    assert_alike(plain, fused)

    jagrec.save_checkpoint(tmp_path, plain)
    with pytest.raises(ValueError, match="no optimizer state"):
        jagrec.load_checkpoint(tmp_path, plain, adam)
    with pytest.warns(UserWarning, match="starts afresh"):
        jagrec.load_checkpoint(tmp_path, fused)
    assert not any(
        t.any() for state in fused.fused_optimizer().state.values() for t in state.values()
    )


KILL_AT_EVERY_WRITE = """
    import itertools, os, signal, sys, torch, jagrec
    from pathlib import Path

    torch.set_num_threads(1)
    model, found = torch.nn.Linear(1, 1, bias=False).requires_grad_(False), []
    for doomed in itertools.count():
        folder = Path(sys.argv[1], str(doomed), "checkpoint")
        model.weight.fill_(1)
        jagrec.save_checkpoint(folder, model)
        model.weight.fill_(2)
        if (child := os.fork()) == 0:
            calls = itertools.count()

            def watch(event, args):
                if event in ("open", "os.rename", "os.remove") and next(calls) == doomed:
                    os.kill(os.getpid(), signal.SIGKILL)

            sys.addaudithook(watch)
            jagrec.save_checkpoint(folder, model)
            os._exit(0)
        was_killed = os.waitpid(child, 0)[1] != 0
        jagrec.load_checkpoint(folder, model)
        found.append(int(model.weight))
        jagrec.save_checkpoint(folder, model)
        assert len(list(folder.parent.rglob("*"))) == 3, "a save clears up after a killed one"
        if not was_killed:
            break
    print(found)
"""


@needs_unix("fork")
@pytest.mark.extended
def test_a_kill_while_replacing_a_checkpoint_leaves_the_old_or_the_new_one(tmp_path):
    found = json.loads(python(KILL_AT_EVERY_WRITE, tmp_path).out)
    assert found == sorted(found)
    assert min(found.count(1), found.count(2)) > 2


@on_ranks(2)
def test_saving_never_writes_over_other_files_or_to_unshared_folders(tmp_path):
    model = build(PLACES)
    (tmp_path / "notes.txt").write_text("mine")
    for path, message in [
        (tmp_path, "holds files, and no checkpoint"),
        (tmp_path / "notes.txt", "is a file"),
        (tmp_path / "notes.txt/below", "cannot be written"),
        (tmp_path / f"host-{ranks.rank()}/checkpoint", "file system that all hosts share"),
    ]:
        with pytest.raises(ValueError, match=message):
            jagrec.save_checkpoint(path, model)
    ranks.gather(None)
    assert list(snapshot(tmp_path).values()) == [b"mine"]


def _peak_while(action):
    def kibibytes(name):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(name))

    with open("/proc/self/clear_refs", "w") as reset:
        reset.write("5")
    before = kibibytes("VmRSS")
    return action(), (kibibytes("VmHWM") - before) * 1024


@needs_linux("/proc")
@pytest.mark.extended
@on_ranks(2)
def test_no_rank_ever_holds_a_whole_large_table(tmp_path):
    def build_large(strategy, rows=1_000_000):
        return shard([table("", rows, 130, "t")], strategy, "rowwise")

    jagrec.save_checkpoint(tmp_path / "warm-up", build_large("row_wise", rows=3000))
    share, constant = 1_000_000 * 131 * 4 / 2, 50e6
    model, peak = _peak_while(lambda: build_large("row_wise"))
    assert 0.9 * share < peak < share + constant
    assert _peak_while(lambda: jagrec.save_checkpoint(tmp_path / "large", model))[1] < constant
    model = build_large("column_wise")
    assert _peak_while(lambda: jagrec.load_checkpoint(tmp_path / "large", model))[1] < constant
    if ranks.rank() == 0:
        shutil.rmtree(tmp_path / "large")


@on_ranks(2)
def test_a_frozen_table_keeps_its_state_through_inference_mode_and_compile(tmp_path):
    model, other = (build(PLACES, seed, tables=torch.optim.Adam) for seed in (0, 1))
    dlrm.step(model, optimizer_of(model), [make_batch(0)])
    for module in model, other:
        module.get_submodule(dlrm.PATH).requires_grad_(False)
    with torch.inference_mode():
        jagrec.save_checkpoint(tmp_path, torch.compile(model))
        jagrec.load_checkpoint(tmp_path, other)
        assert_alike(other, model, tolerance=0)
    for module in model, other:
        dlrm.step(module.requires_grad_(True), optimizer_of(module), [make_batch(1)])
    assert_alike(other, model)


@on_ranks(2)
def test_dense_layers_under_fully_shard_are_saved_and_loaded_with_the_tables(tmp_path):
    from torch.distributed.fsdp import fully_shard

    def with_fsdp(model):
        fully_shard(
            model.module.model.over_arch, mesh=torch.distributed.init_device_mesh("cpu", (2,))
        )
        return model

    jagrec.save_checkpoint(tmp_path / "saved", with_fsdp(build(PLACES)))
    whole, other = build(seed=1), with_fsdp(build(PLACES, seed=1))
    for model in whole, other:
        jagrec.load_checkpoint(tmp_path / "saved", model)
    assert_alike(whole, build(), tolerance=0)
    with torch.no_grad():
        torch.testing.assert_close(other(make_batch(0)), whole(make_batch(0)))


@on_ranks(2)
def test_pytorchs_other_ways_to_save_work_or_raise(tmp_path):
    model, other = build(PLACES), build(PLACES, seed=1)
    dcp.async_save(get_model_state_dict(model), checkpoint_id=tmp_path).result()
    dcp.load(other.state_dict(), checkpoint_id=tmp_path)
    assert_alike(other, model, tolerance=0)
    for state in model.state_dict(), model.fused_optimizer.state_dict():
        with pytest.raises(TypeError, match="only this rank's shards"):
            torch.save(state, tmp_path / f"{ranks.rank()}.pt")
