import pickle
import threading

import numpy as np
import pytest

import ptfile
from ptfile.errors import check_choice
from ptfile.sources import jobs
from ptfile.sources.records import memory_record
from ptfile.sources.remote.failures import for_reply
from ptfile.wording import as_command, option
from tests.support import STATE, flipped, put, run, written


@pytest.mark.parametrize("data", [flipped(written(), STATE["head.weight"]), written()[:-200]])
def test_advice_to_salvage_suits_the_caller(in_a_folder_of_its_own, data):
    put("bad.pt", data)
    with pytest.raises(ptfile.CorruptError, match=r"ptfile\.convert\(\.\.\., salvage=True\)"):
        ptfile.load("bad.pt")
    assert "`ptfile convert --salvage`" in run("stats", "bad.pt", status=2)[1]


def test_a_wrong_choice_names_the_keyword_or_the_flag():
    with pytest.raises(ptfile.UsageError, match=r"^sort must be one of"):
        check_choice("sort", "c", ("a", "b"))
    with pytest.raises(ptfile.UsageError, match=r"^--sort must be one of"):
        as_command(check_choice, "sort", "c", ("a", "b"))


def test_denied_access_names_the_keyword_or_the_flag():
    assert "in storage_options," in str(for_reply(403, {}))
    assert "in --storage-option," in str(as_command(for_reply, 403, {}))


def test_helper_threads_word_messages_as_their_caller_does():
    all_threads, seen = threading.Barrier(3, timeout=30), []

    def produce():
        all_threads.wait()
        return option("threads")

    as_command(jobs.run, [jobs.Job(jobs.BATCH_BYTES, produce, seen.append)] * 3, 3)
    assert seen == ["--threads"] * 3


def test_a_record_that_is_pickled_by_value_is_checked():
    record = memory_record(b"content")
    record.crc = 1
    with pytest.raises(ptfile.ChecksumError, match="salvage=True"):
        pickle.dumps(record)


@pytest.mark.parametrize("command", ["info", "stats"])
def test_a_trainers_optimizer_is_named_as_not_read_and_is_no_warning(command):
    ptfile.save({"w": np.ones(2)}, "run/")
    ptfile.save({"exp_avg": np.ones(2)}, "run/optimizer.pt")
    said = "".join(run(command, "run"))
    assert "not read" in said and "optimizer.pt" in said and "warning" not in said
