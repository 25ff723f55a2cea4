"""Input past each limit, a full disk, a damaged cache, and two runs at once."""

import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from reelvec import InputError, ReelvecError
from reelvec.extract import read_products
from reelvec.extract.gold import read_gold
from reelvec.extract.schema import Schemas
from support.commands import cli
from support.products import gives_its_number, rows_of, run, values_of, write_pdf, write_products


def sparse(path, size):
    """Write a file of zeros that takes no room on the disk."""
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.truncate(size)
    return path


@pytest.mark.parametrize("read", [read_products, read_gold])
@pytest.mark.parametrize(("name", "mib"), [("a.csv", 512), ("a.xlsx", 512), ("a.jsonl", 2048)])
def test_files_past_their_limit(tmp_path, read, name, mib):
    with pytest.raises(InputError, match=f"{name}: it is past the limit of {mib:,} MiB"):
        read(sparse(tmp_path / name, (mib << 20) + 1))


@pytest.mark.parametrize(
    ("read", "name", "text", "cause"),
    [
        (Schemas, "s.txt", "\n".join(f"p{n}" for n in range(1001)), "1,000 properties"),
        (Schemas, "s.txt", "p" * 201, "200 characters"),
        (read_gold, "g.csv", "sku,property,value" + "\nA,Power,1W" * 1001, "1,000 values"),
    ],
    ids=["properties", "name", "values"],
)
def test_lists_past_their_limit(tmp_path, read, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: .* past the limit of {cause}"):
        read(tmp_path / name)


def test_a_product_past_a_limit_fails_alone(tmp_path, server):
    folder = write_products(tmp_path / "products", 1)
    for number in range(1001):
        sparse(folder / f"many/{number}.png", 1)
    sparse(folder / "heavy/a.png", (256 << 20) + 1)
    (folder / "wide").mkdir()
    (folder / "wide/a.ppm").write_bytes(b"P4 16385 16384\n" + bytes(9))
    (folder / "tall").mkdir()
    Image.new("L", (2, 170_000)).save(folder / "tall/a.png")
    write_pdf(folder / "long/a.pdf", [Image.new("1", (9, 9))] * 101)
    report, rows = run(folder, server)
    limits = {
        failure.path: failure.reason.split("past the limit of ")[-1] for failure in report.failed
    }
    assert limits == {
        "many": "1,000", "heavy": "256 MiB", "wide": "268,435,456 pixels", "tall": "200 tiles",
        "long": "100",
    }  # fmt: skip
    assert rows["P0"]["outcome"] == "done"
    assert len(server.requests) == 2


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_no_reply(tmp_path, server):
    folder = write_products(tmp_path / "products", 30)
    out = tmp_path / "out.jsonl"
    command = ["extract", folder, "-o", out, "--url", server.url, "--check", "off"]
    command += ["--concurrency", 1]

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    message = cli(*command, status=1, preexec_fn=limit_file_size).stderr.splitlines()[-1]
    assert message.startswith(f"error: cannot use the cache {out}")
    assert 0 < len(server.requests) < 60
    assert len(rows_of(out)) < 30
    assert run(folder, server).report.outcomes["done"] == 30
    assert len(server.requests) <= 62  # one was not saved, and one more may have been on its way


def test_a_second_run_on_one_output_is_refused(products, server):
    has_asked = threading.Event()
    may_answer = threading.Event()

    def answer(request):
        has_asked.set()
        may_answer.wait(30)
        return gives_its_number(request)

    server.answer = answer
    with ThreadPoolExecutor() as pool:
        first_run = pool.submit(run, products, server)
        assert has_asked.wait(30)
        with pytest.raises(ReelvecError, match=r"another run is writing .*out\.jsonl"):
            run(products, server)
        may_answer.set()
    assert len(first_run.result().rows) == 3
    assert len(server.requests) == 6


@pytest.mark.parametrize(
    ("damage", "lost_replies"),
    [(lambda data: bytes(100) + data[100:], 6), (lambda data: data.replace(b"3W", b"8W"), 1)],
    ids=["header", "value"],
)
def test_a_damaged_cache_costs_only_requests(products, server, tmp_path, damage, lost_replies):
    before = run(products, server).rows
    [file] = (tmp_path / "out.jsonl.cache").glob("*.sqlite")
    file.write_bytes(damage(file.read_bytes()))
    report, after = run(products, server)
    assert report.usage.requests == lost_replies
    assert list(map(values_of, after.values())) == list(map(values_of, before.values()))
