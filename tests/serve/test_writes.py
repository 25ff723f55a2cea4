"""A batch of writes has the effect that its writes would have one after another."""

from unittest.mock import patch

from reelvec.errors import MediaError, UnknownItem
from reelvec.serve.protocol import Upload
from reelvec.serve.writes import DeleteWrite, PatchWrite, PutWrite, apply_writes


def test_writes_to_one_id_keep_their_order_and_other_ids_share_a_batch(engine, videos):
    (videos / "bad.mp4").write_bytes(b"no video")
    good, bad = (Upload(str(videos / name), name) for name in ("a.mp4", "bad.mp4"))
    writes = [
        PutWrite("a", good, {"n": 1}),
        PatchWrite("a", {"m": 2}),
        PutWrite("a", bad, {"n": 3}),
        PatchWrite("b", {"n": 4}),
        PutWrite("c", good, {}),
        DeleteWrite("c"),
        PutWrite("b", good, {"n": 5}),
    ]
    engine.items.create_store()
    with patch.object(engine.items, "put", wraps=engine.items.put) as put:
        results = apply_writes(engine, writes)

    batches = [[item.id for item in call.args[0]] for call in put.call_args_list]
    assert batches == [["a", "c"], ["b"], ["a"]]
    assert results[0].item.metadata == {"n": 1}
    assert (type(results[2]), type(results[3])) == (MediaError, UnknownItem)
    assert engine.item("a").metadata == {"n": 1, "m": 2}
    assert engine.item("b").metadata == {"n": 5}
    assert engine.item("c") is None
