"""A quick share of the power-cut sweep, and proof that the sweep can fail."""

from unittest.mock import ANY

import pytest

from midge.errors import StoreError
from midge.mesh.peer import Peer
from midge.store import compaction, log, records, segments
from midge.store.catalog import Catalog
from midge.store.liveness import Liveness
from midge.store.store import Store
from tools.flash.cuts import Run, all_workloads
from tools.flash.sweep import Job


@pytest.mark.parametrize(("place", "workload"), list(enumerate(sorted(all_workloads()))))
def test_every_promise_is_kept(place, workload):
    assert Job(workload, ("nor", "disk")[place % 2], 1, 400).run() == ""


def test_every_promise_is_kept_under_littlefs():
    assert Job("retained", "rp2", 0, 120).run() == ""


def remove_the_commit(patch):
    patch.setattr(Store, "commit", lambda store, *_: setattr(store.log, "urgent", False))


def remove_the_sync(patch):
    def write_only(self):
        if self.unsynced:
            self.write(self.order[-1], self.offset - self.unsynced, self.pending[: self.unsynced])
        self.unsynced, self.synced_seq = 0, self.seq

    patch.setattr(log.Log, "sync", write_only)


def remove_the_checksum(patch):
    patch.setattr(log, "CRC_RESIDUE", ANY)


def part_the_receipt_from_its_message(patch):
    patch.setattr(records, "RECEIPT", records.STATE)


def acknowledge_a_handover_unstored(patch):
    def finish(handover):
        while handover._entries:
            handover._answer(handover._entries[0])
        handover.is_due = False

    patch.setattr("midge.forward.handover.Handover.finish", finish)


def forget_the_number_of_a_handover(patch):
    patch.setattr("midge.forward.handover.SENT_AHEAD", 0)


def trust_a_copy_before_its_source_is_retired(patch):
    patch.setattr(segments, "_undo_copy", lambda *_: None)


def leave_repeats_pointing_at_their_old_templates(patch):
    patch.setattr(compaction, "redirect", lambda *_: None)


def remove_segments_unannounced(patch):
    patch.setattr(log.Log, "count_removal", lambda *_: None)


def ignore_the_parents_mark(patch):
    patch.setattr(Peer, "_find", lambda *_: 0)
    no_mark = property(lambda _: (0, 0), lambda *_: None)
    patch.setattr("midge.forward.forwarder.Forwarder.mark", no_mark)


def compact_away_queued_messages(patch):
    patch.setattr(Catalog, "is_queued", lambda *_: False)


def compact_away_what_was_not_loaded(patch):
    patch.setattr(Liveness, "_is_unloaded", lambda *_: False)


@pytest.mark.parametrize(
    ("mutate", "workload", "complaint"),
    [
        (remove_the_commit, "queued", "lost"),
        (remove_the_sync, "queued", "lost"),
        (remove_the_checksum, "queued", "makes no sense"),
        (part_the_receipt_from_its_message, "qos2", "lost|did not|retains"),
        (part_the_receipt_from_its_message, "link", "lost|did not"),
        (ignore_the_parents_mark, "link", "was deleted"),
        (acknowledge_a_handover_unstored, "link", "lost|did not"),
        (forget_the_number_of_a_handover, "link", "was deleted"),
        (trust_a_copy_before_its_source_is_retired, "retained", "retains"),
        (leave_repeats_pointing_at_their_old_templates, "readings", "lost|did not|torn|retains"),
        (remove_segments_unannounced, "queued", "loss of a segment"),
        (compact_away_queued_messages, "queued", "lost|did not"),
        (compact_away_what_was_not_loaded, "crowded", "lost|did not"),
    ],
)
def test_the_sweep_catches_a_broken_store(monkeypatch, mutate, workload, complaint):
    mutate(monkeypatch)
    # With no checksum, garbage trips up recovery before a client sees it.
    with pytest.raises((AssertionError, StoreError), match=complaint):
        for seed in (4, 0, 2, 3, 5, 6):  # Some faults show at only one cut in a thousand.
            Run(workload, "nor", seed).run(1500)
