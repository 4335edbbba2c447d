"""Plans corrupted by hand, one kind of fault each."""

from dataclasses import replace

import pytest

import benday as bd
from benday.base.errors import CompilerBugError
from benday.planning.verifier import verify_schedule
from support.helpers import labelled, normal, parse, perceptron

TEXT = """(float[4,4] x, int64[4] labels) => (float[4,8] y) {
    a = MatMul(x, w)  b = Tanh(a)  t = Transpose(b)  c = Add(b, t)  y = Concat <axis = 1> (b, c)
    s = Unsqueeze(y, zero)  h = RNN <hidden_size = 8> (s, u, r)  z = Reshape(h, rows) }"""


def fresh_schedule():
    model = bd.load(parse(TEXT, w=normal(4, 4), u=normal(1, 8, 8), r=normal(1, 8, 8), zero=[0], rows=[4, 8]))
    model.prefer_inplace("y", {"ConcatInplace": 100})
    trainer = bd.Trainer(
        model, bd.CrossEntropy("z"), trainable=["w", "r"], patterns=bd.Patterns("none", enable=["InPlace"])
    )
    return trainer.plan({"x": normal(4, 4), "labels": [0] * 4})._schedule


def maker(schedule, name):
    return next(entry for entry in schedule.entries if any(each.logical.value.name == name for each in entry.writes))


def first(schedule, wanted):
    return next(entry for entry in schedule.entries if wanted(entry))


def move(schedule, entry, position):
    schedule.entries.remove(entry)
    schedule.entries.insert(position, entry)


def buffer_of(schedule, name):
    return next(home.buffer for value, home in schedule.homes.items() if value.name == name)


def reader_before_writer(s):
    move(s, maker(s, "c"), 0)


def live_buffers_overlap(s):
    maker(s, "c").writes[0].buffer.address = buffer_of(s, "x").address


def inputs_overlap(s):
    buffer_of(s, "labels").address = buffer_of(s, "x").address


def buffer_leaves_the_arena(s):
    buffer_of(s, "x").address = s.arena_bytes


def read_at_the_wrong_offset(s):
    read = maker(s, "c").reads[0]
    maker(s, "c").reads[0] = replace(read, physical=read.physical._replace(offset=read.physical.offset + 1))


def in_place_over_a_transposed_read(s):
    entry = maker(s, "c")
    write, there = entry.writes[0], entry.reads[0].physical
    s.homes[write.logical.value].place = place = write.physical._replace(offset=there.offset)
    entry.writes[0] = replace(write, physical=place)


def needed_copy_is_skipped(s):
    first(s, lambda entry: entry.kind == "kernel" and entry.nodes[0].op.type == "Tanh").kind = "alias"
    maker(s, "c").kind = "alias"


def update_before_the_commit_point(s):
    move(s, first(s, lambda entry: entry.kind == "commit"), len(s.entries) - 2)


def check_after_the_commit_point(s):
    move(s, first(s, lambda entry: entry.kind == "commit"), 0)


def weight_overwritten_before_its_last_reader(s):
    reader = maker(s, "a")
    s.entries.insert(len(s.entries) - 1, replace(reader, reads=reader.reads[1:], writes=[]))


def frozen_weight_is_written(s):
    s.entries[-1].reads.clear()


def workspace_on_an_operand(s):
    loop = first(s, lambda entry: entry.kind == "repeat")
    loop.workspace.address = loop.writes[0].buffer.address


def fault_inside_a_loop(s):
    first(s, lambda entry: entry.kind == "repeat").bodies[0].entries[:-1] = reversed(
        first(s, lambda entry: entry.kind == "repeat").bodies[0].entries[:-1]
    )


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (reader_before_writer, "before it is written"),
        (live_buffers_overlap, "overwrote it|overwrites"),
        (inputs_overlap, "on top of another input"),
        (buffer_leaves_the_arena, "outside the arena"),
        (read_at_the_wrong_offset, "wrong places"),
        (in_place_over_a_transposed_read, "overwrites 'b' while it still reads it"),
        (needed_copy_is_skipped, "skips a copy"),
        (update_before_the_commit_point, "changes state before the commit point"),
        (check_after_the_commit_point, "can fail after the commit point"),
        (weight_overwritten_before_its_last_reader, "reads 'w' after entry"),
        (frozen_weight_is_written, "read-only"),
        (workspace_on_an_operand, "workspace"),
        (fault_inside_a_loop, "before it is written"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_the_verifier_catches(corrupt, message):
    schedule = fresh_schedule()
    verify_schedule(schedule)
    corrupt(schedule)
    with pytest.raises(CompilerBugError, match=message):
        verify_schedule(schedule)


def transfer(s, kind):
    return first(s, lambda entry: entry.kind == "transfer" and entry.nodes[0].op.type == kind)


def wait_for(s, kind):
    return first(s, lambda entry: entry.awaited is transfer(s, kind).nodes[0])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda s: move(s, wait_for(s, "Fetch"), len(s.entries) - 2), "a transfer under way"),
        (lambda s: s.entries.pop(-2), "returns while a transfer"),
        (lambda s: move(s, transfer(s, "Store"), 0), "changes state before the commit point"),
    ],
)
def test_the_verifier_follows_transfers(corrupt, message, tmp_path):
    schedule = bd.Trainer(perceptron(), bd.CrossEntropy("logits"), offload=tmp_path).plan(labelled())._schedule
    verify_schedule(schedule)
    corrupt(schedule)
    with pytest.raises(CompilerBugError, match=message):
        verify_schedule(schedule)
