"""Reading with a chat model: strategies, cut-off answers, and the annotation pipeline."""

import json
import re

import pytest

from reelvec.extract import Model
from reelvec_bench.fixtures.servers import MockResponse
from support.products import (
    gives_its_number,
    number_of,
    run,
    says,
    values_of,
    write_image,
    write_products,
)

DENSE_TABLE = [
    *(("Power", f"{number}W") for number in range(9)),
    *(("Speed", f"{number}rpm") for number in range(9)),
]


def gives_four_values_at_most(request):
    """Answer with what is asked of `DENSE_TABLE`, and be cut off in the fifth value."""
    closing = request.parts[-1]["text"]
    only = re.search(r"only these properties: (\[.*?\])", closing)
    entries = []
    for name, value in DENSE_TABLE:
        is_asked = not only or name in json.loads(only[1])
        is_given = json.dumps([name, value]) in closing
        if is_asked and not is_given:
            entries.append({"name": name, "value": value})
    text = json.dumps({"attributes": entries[:5]})
    return MockResponse(text[:-5], cut_off=True) if len(entries) > 4 else MockResponse(text)


def test_a_dense_table_is_read_to_its_end(tmp_path, server):
    server.answer = gives_four_values_at_most
    folder = write_products(tmp_path / "products", 1, images=1)
    row = run(folder, server).rows["P0"]
    assert row["outcome"] == "done"
    assert values_of(row) == DENSE_TABLE
    openings = {json.dumps(request.parts[:2]) for request in server.requests}
    assert len(openings) == 1  # for the server's prefix cache


def test_with_no_follow_ups_a_cut_off_answer_is_partial(tmp_path, server):
    server.answer = gives_four_values_at_most
    folder = write_products(tmp_path / "products", 1, images=1)
    row = run(folder, server, follow_ups=0).rows["P0"]
    assert row["outcome"] == "partial"
    assert values_of(row) == DENSE_TABLE[:4]
    assert row["not_read"] == ["Speed", "Voltage", "Weight"]


@pytest.mark.parametrize(
    ("response", "tries"),
    [
        (MockResponse("<think>Hmm", cut_off=True), 1),
        (MockResponse('Draft: {"Power": "220V"} Wait, that is the charger', cut_off=True), 1),
        (MockResponse('Perhaps {"Power": "220V", "Speed": "1', cut_off=True), 1),
        (MockResponse('{"error": "blind"}'), 2),
    ],
)
def test_an_answer_with_nothing_to_go_on_fails_and_can_be_retried(
    products, server, response, tries
):
    server.answer = lambda _: response
    assert run(products, server).report.outcomes["failed"] == 3
    assert len(server.requests) == 6 * tries
    server.answer = gives_its_number
    assert run(products, server, retry_failed=True).report.outcomes["done"] == 3


def test_a_model_that_loops_is_not_asked_on(products, server):
    loop = '{"attributes": [' + '{"name": "Power", "value": "5W"},' * 20
    server.answer = lambda _: MockResponse(loop, cut_off=True)
    assert run(products, server).report.outcomes["partial"] == 3
    assert len(server.requests) == 6


def ended_as_a_loop(text):
    """Return an answer that vLLM's server stopped because it repeats itself."""
    choice = {"message": {"content": text}, "finish_reason": "repetition"}
    return MockResponse(json.dumps({"choices": [choice]}), raw=True)


@pytest.mark.parametrize(
    ("text", "outcome", "cause"),
    [
        ('{"attributes":[' + '{"name":"Power","value":"5W"},' * 3, "partial", "repeats itself"),
        ('{"attributes":' + "\n" * 32, "failed", "disable_any_whitespace"),
        ("Hmm. " * 16, "failed", "repeats itself"),
    ],
    ids=["of values", "of white space", "of thoughts"],
)
def test_a_loop_that_vllm_ends_is_not_asked_on(products, server, text, outcome, cause):
    server.answer = lambda _: ended_as_a_loop(text)
    for _ in ("sent", "cached"):
        report, rows = run(products, server)
        assert report.outcomes[outcome] == 3
        assert cause in rows["P0"]["problems"][0]["cause"]
        assert len(server.requests) == 6


def test_a_loop_inside_a_value_costs_no_other_property(tmp_path, server):
    def loops_on_the_power(request):
        closing = request.parts[-1]["text"]
        if "only these" in closing and "Power" not in closing:
            return says(Speed="9rpm") if "Speed" in closing else says()
        return ended_as_a_loop('{"attributes":[{"name":"Power","value":"1' + "0" * 32)

    server.answer = loops_on_the_power
    row = run(write_products(tmp_path / "products", 1, images=1), server).rows["P0"]
    assert values_of(row) == [("Speed", "9rpm")]
    assert "repeats itself" in row["problems"][0]["cause"]


def test_joint_sends_a_products_images_at_once(tmp_path, server):
    folder = write_products(tmp_path / "products", 1, images=4)
    row = run(folder, server, strategy="joint").rows["P0"]
    assert len(values_of(row)) == 4
    [request] = server.requests
    assert [number_of(image) for image in request.images] == [0, 1, 2, 3]


def test_joint_halves_what_is_refused(tmp_path, server):
    def refuses_image_3(request):
        is_refused = 3 in map(number_of, request.images)
        return MockResponse("bad image", 400) if is_refused else gives_its_number(request)

    server.answer = refuses_image_3
    folder = write_products(tmp_path / "products", 1, images=4)
    row = run(folder, server, strategy="joint").rows["P0"]
    assert row["outcome"] == "partial"
    assert len(values_of(row)) == 3
    assert row["problems"][0]["cause"].startswith("P0/3.png: ")


def test_a_server_that_takes_one_image_does_not_stop_a_joint_run(products, server, monkeypatch):
    monkeypatch.setattr("reelvec.extract.chat.client._MAX_FAILURES_IN_A_ROW", 1)
    refusal = MockResponse("At most 1 image(s) may be provided in one prompt", 400)
    server.answer = lambda request: refusal if request.images[1:] else gives_its_number(request)
    assert run(products, server, strategy="joint").report.outcomes["done"] == 3


def test_single_makes_a_row_of_each_image(products, server):
    row = run(products, server, strategy="single").rows["P1#1"]
    assert values_of(row) == [("Power", "3W")]
    assert row["record_id"] == "P1#1"
    assert row["original_item_id"] == "P1"
    assert row["image_path"] == "P1/3.png"


def test_the_simple_prompt_allows_other_names(products, server):
    server.answer = lambda _: says(Colour="red")
    assert values_of(run(products, server, prompt="simple").rows["P0"]) == [("Colour", "red")]
    assert "enum" not in json.dumps(server.requests[0].body["response_format"])


def answer_in_the_annotation_pipeline(request):
    """Image 2 is of no use. The auditor passes only powers and speeds."""
    number = number_of(request.images[0])
    if '"product"' in request.text:
        return MockResponse('{"product": "a pump"}')
    if '"useful"' in request.text:
        return MockResponse(json.dumps({"useful": number != 2}))
    assert 'Product: "a pump"' in request.text
    if request.body["model"] == "auditor":
        right = re.findall(r'(\d)\. \["(?:Power|Speed)', request.text)
        return MockResponse(json.dumps({"right": list(map(int, right))}))
    if request.body["model"] == "a":
        return says(Power="1.5kW", Voltage="9V", Colour="red")
    return says(power="1500 W", Speed=f"{number}rpm")


def annotated_row(tmp_path, server, **settings):
    server.answer = answer_in_the_annotation_pipeline
    return run(
        write_products(tmp_path / "products", 1, images=3),
        models=[Model("a", server.url), Model("b", server.url)],
        auditor=Model("auditor", server.url),
        identify=True,
        filter_images=True,
        **settings,
    ).rows["P0"]


def test_the_annotation_pipeline(tmp_path, server):
    row = annotated_row(tmp_path, server)
    assert row["outcome"] == "done"
    assert row["main_entity"] == "a pump"
    assert list(row["skipped_images"]) == ["P0/2.png"]
    assert values_of(row) == [("Power", "1.5kW"), ("Speed", "0rpm"), ("Speed", "1rpm")]
    power, *speeds = row["prediction_cpv_results"]
    assert {evidence["reader"] for evidence in power["evidence"]} == {"a", "b"}
    assert "conflict" not in power
    assert all(speed["conflict"] for speed in speeds)
    assert [(value["property_name"], value["reason"]) for value in row["held"]] == [
        ("Voltage", "the auditor rejects it"),
        ("Colour", "the property is not in the schema"),
    ]


def test_known_values_overrule_what_is_read(tmp_path, server):
    known = tmp_path / "known.csv"
    known.write_text("sku,Speed,Weight\nP0,1 r/min,3kg\n")
    row = annotated_row(tmp_path, server, known=known)
    reported = row["prediction_cpv_results"]
    states = [(value["property_value"], value["catalogue"]) for value in reported]
    assert states == [("1.5kW", "new"), ("1 r/min", "confirmed"), ("3kg", "unseen")]
    assert row["held"][0]["catalogue"] == "contradicted"


def test_a_products_row_of_a_size_table_and_the_schemas_limits(tmp_path, server):
    entries = [
        {"name": "Power", "value": "1kW", "variant": "X-1"},
        {"name": "Power", "value": "2kW", "variant": "X-2"},
        {"name": "Colour", "value": "mauve"},
        {"name": "Weight", "value": "3m"},
        {"name": "Speed", "value": "high"},
    ]
    server.answer = lambda _: MockResponse(json.dumps({"attributes": entries}))
    for name in ("x2", "family"):
        write_image(tmp_path / "products" / name / "a.png", 1)
    schema = "property,type,unit,values\nPower\nColour,,,red|blue\nWeight,,kg\nSpeed,number"
    (tmp_path / "products/schema.csv").write_text(schema)
    rows = run(tmp_path / "products", server).rows
    assert values_of(rows["x2"]) == [("Power", "2kW")]
    assert values_of(rows["family"]) == [("Power", "1kW"), ("Power", "2kW")]
    assert "conflict" not in rows["family"]["prediction_cpv_results"][0]
    assert len(rows["family"]["held"]) == 3
