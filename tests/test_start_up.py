"""What need not be made again: compiled code on disk, and programs after the cache has been released."""

import gc
import logging
import os
import weakref
from pathlib import Path

import jax
import pytest
import torch
from test_models import compilations
from test_scheduling import TINY
from tiny_models import Oracle, greedy, random_prompts, save_model

from gemel.models import LLM
from gemel.models.runners import backends, compile_cache, jax_runner

ONE_BUCKET = {"dtype": "float32", "max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=1, **TINY)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "xla"


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_released_cache_frees_its_memory_and_comes_back_without_compiling(folder, backend):
    def bytes_in_use():
        gc.collect()
        if backend == "jax":
            return sum(array.nbytes for array in jax.live_arrays())
        alive = sum(each().nbytes for each in pages if each() is not None)
        return alive if llm.device.is_cpu else torch.cuda.memory_allocated()

    llm, prompts = LLM(folder, backend=backend, num_gpu_blocks_override=1024, **ONE_BUCKET), random_prompts(17)
    llm.generate(prompts, greedy(1))
    pages = list(map(weakref.ref, llm.engine.runner.caches[0][:2]))
    programs, before = set(llm.engine.runner.programs), bytes_in_use()
    llm.release_cache()
    llm.release_cache()
    assert before - bytes_in_use() >= 1024 * 16 * 2 * 32 * 4
    with pytest.raises(RuntimeError, match=r"call restore_cache\(\) first"):
        llm.generate(prompts)
    with compilations() as seen:
        llm.restore_cache()
        llm.restore_cache()
        assert set(llm.engine.runner.programs) == programs
        completions = llm.generate(prompts, greedy(2))
    assert not seen
    Oracle(folder).assert_greedy(prompts, completions)


def test_a_second_start_traces_nothing_unless_the_model_or_the_file_differs(folder, disk, tmp_path, monkeypatch):
    traced, run = [], jax_runner.run
    monkeypatch.setattr(jax_runner, "run", lambda *arguments: traced.append(1) or run(*arguments))

    def traces(folder):
        traced.clear()
        Oracle(folder).assert_greedy([[1, 2]], LLM(folder, backend="jax", **ONE_BUCKET).generate([1, 2], greedy(2)))
        return len(traced)

    assert (traces(folder), traces(folder)) == (1, 0)
    [file] = disk.iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert (traces(folder), traces(folder)) == (1, 0)
    assert traces(save_model(tmp_path / "other", num_hidden_layers=1, rms_norm_eps=0.1, **TINY)) == 1


def small_entry(settings):
    x = jax.numpy.ones(2)
    return compile_cache.Entry(settings, (x,), x), jax.jit(jax.numpy.negative).lower(x).compile()


def test_other_settings_of_jax_find_nothing(disk):
    entry, compiled = small_entry(1)
    entry.save(compiled)
    assert small_entry(1)[0].load()(jax.numpy.ones(2)).tolist() == [-1, -1]
    assert small_entry(2)[0].load() is None
    with jax.default_matmul_precision("bfloat16"):
        assert small_entry(1)[0].load() is None


def test_the_files_used_longest_ago_are_removed(disk, monkeypatch):
    entries, [compiled, *_] = zip(*map(small_entry, range(3)), strict=True)
    entries[0].save(compiled)
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 2.5 * next(disk.iterdir()).stat().st_size)
    entries[1].save(compiled)
    for file in disk.iterdir():
        os.utime(file, (0, 0))
    entries[0].load()
    entries[2].save(compiled)
    assert [entry.load() is not None for entry in entries] == [True, False, True]


@pytest.mark.parametrize("module", ["models/layers/attention.py", "models/config.py", "interop/formats.py"])
def test_other_source_has_another_key(module, monkeypatch):
    monkeypatch.setattr(backends, "IMPORTED_AT", float("inf"))
    before, read = compile_cache._software.__wrapped__(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * path.match(module))
    assert compile_cache._software.__wrapped__() != before


def test_source_that_changed_after_it_was_imported_keeps_nothing(disk, monkeypatch):
    monkeypatch.setattr(backends, "IMPORTED_AT", 0)
    monkeypatch.setattr(compile_cache, "_software", compile_cache._software.__wrapped__)
    entry, compiled = small_entry(1)
    entry.save(compiled)
    assert entry.load() is None and not disk.exists()


def test_a_folder_that_others_can_write_is_not_trusted(disk, caplog):
    entry, compiled = small_entry(1)
    entry.save(compiled)
    disk.chmod(0o777)
    with caplog.at_level(logging.WARNING):
        assert small_entry(1)[0].load() is None
    assert "others can write to" in caplog.text
