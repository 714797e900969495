"""What counts as the same turn."""

import json

import pytest

from spend_watchdog.gateway.dialects import metering
from spend_watchdog.gateway.fingerprint import Turns


def fingerprint(body, path="/v1/responses"):
    return Turns().fingerprint(metering(path).describe(path, body))


def chat(n, arguments, result):
    call = {"id": f"c{n}", "type": "function", "function": {"name": "run", "arguments": str(arguments)}}
    return [
        {"role": "assistant", "content": f"Attempt {n}.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": f"c{n}", "content": result},
    ]


def responses(n, arguments, result):
    return [
        {"type": "reasoning", "id": f"r{n}", "encrypted_content": str(n)},
        {"type": "function_call", "id": f"f{n}", "call_id": f"c{n}", "name": "run", "arguments": str(arguments)},
        {"type": "function_call_output", "call_id": f"c{n}", "output": result},
    ]


def messages(n, arguments, result):
    thought = {"type": "thinking", "thinking": f"Attempt {n}.", "signature": str(n)}
    use = {"type": "tool_use", "id": f"t{n}", "name": "run", "input": arguments}
    return [
        {"role": "assistant", "content": [thought, {"type": "text", "text": f"Attempt {n}."}, use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": f"t{n}", "content": result}]},
    ]


def said(*texts):
    return [{"role": ("assistant", "user")[n % 2], "content": text} for n, text in enumerate(texts)]


def distinct(step, model=lambda n: "m"):
    """How many different turns a conversation sends as it grows by six steps."""
    context, seen = [{"role": "user", "content": "Go."}], set()
    for n in range(6):
        context += step(n)
        seen.add(fingerprint({"model": model(n), "messages": context}))
    return len(seen)


@pytest.mark.parametrize("shape", [chat, responses, messages])
def test_a_verify_loop_repeats_although_its_context_ids_and_words_change(shape):
    assert distinct(lambda n: shape(n, {"id": 1}, "failed")) == 1


@pytest.mark.parametrize("shape", [chat, responses, messages])
def test_a_new_argument_result_or_model_is_progress(shape):
    assert distinct(lambda n: shape(n, {"id": n}, "ok")) == 6
    assert distinct(lambda n: shape(n, {}, f"{6 - n} tests fail")) == 6
    assert distinct(lambda n: shape(n, {}, "ok"), model=str) == 6


def test_two_agents_in_ping_pong_repeat_also_long_after_a_tool_call():
    assert distinct(lambda n: chat(n, {}, "ok") * (n == 0) + said("Please verify.", "Please analyse.")) == 1
    assert distinct(lambda n: [{"role": "user", "content": "Verify it again."}]) == 1


def test_saying_continue_to_a_model_that_writes_on_is_progress():
    assert distinct(lambda n: said(f"Chapter {n}", "Continue.")) == 6


def test_a_conversation_that_grows_only_by_the_models_own_words_repeats_when_they_do():
    assert distinct(lambda n: said("Nothing to add.")) == 1
    assert distinct(lambda n: said(f"Chapter {n}")) == 6


def test_one_question_about_many_documents_is_no_repeat():
    question = {"role": "user", "content": "Summarise it."}
    requests = [{"messages": [{"role": "system", "content": f"Document {n}"}, question]} for n in range(3)]
    requests += [{"system": f"Document {n}", "messages": [question]} for n in range(3)]
    requests += [{"instructions": f"Document {n}", "input": "Summarise it."} for n in range(3)]
    requests += [{"previous_response_id": f"unseen_{n}", "input": "Summarise it."} for n in range(3)]
    assert len(set(map(fingerprint, requests))) == 12


def test_a_template_with_a_fixed_answer_and_question_repeats_only_with_the_same_document():
    templates = [
        lambda text: {"messages": [{"role": "user", "content": text}, *said("OK", "Summarise")]},
        lambda text: {"messages": [{"role": "system", "content": text}, *said("OK", "Summarise")]},
        lambda text: {"system": text, "messages": [{"role": "user", "content": "Read it."}, *said("OK", "Summarise")]},
        lambda text: {"input": said("Ready", text, "OK", "Are you sure?", "Yes", "Summarise")},
    ]
    for template in templates:
        assert len({fingerprint(template(f"Document {n % 3}")) for n in range(6)}) == 3


@pytest.mark.parametrize(("documents", "turns"), [(range(6), 6), ([0] * 6, 1)])
def test_so_does_one_whose_conversation_the_provider_keeps(documents, turns):
    known, seen = Turns(), set()

    def ask(name, **body):
        turn = known.fingerprint(metering("/responses").describe("/responses", body))
        known.remember({"id": name, "output": said("OK")}, turn)
        return turn

    for n, document in enumerate(documents):
        ask(f"read {n}", input=f"Document {document}")
        first = ask(f"asked {n}", input="Summarise", previous_response_id=f"read {n}")
        assert ask("again", input="Summarise", previous_response_id=f"asked {n}") == first
        seen.add(first)
    assert len(seen) == turns


STAMPED = [
    lambda n, output: f"Chunk ID: 8b16{n}f\nWall time: 0.000{n} seconds\nProcess exited with code 1\nOutput:\n{output}",
    lambda n, output: [
        {"type": "input_text", "text": f"Script completed\nWall time 0.{n} seconds\nOutput:\n"},
        {
            "type": "input_text",
            "text": json.dumps({"chunk_id": f"a{n}", "wall_time_seconds": n / 1e6, "output": output}),
        },
    ],
    lambda n, output: f"Output: {output}\nProcess Group PGID: {10**n}",
]


@pytest.mark.parametrize("stamped", STAMPED)
def test_an_agents_own_stamps_are_no_progress_but_the_output_within_them_is(stamped):
    def step(n, output):
        *move, result = responses(n, {}, stamped(n, output))
        return [*move, result | {"internal_chat_message_metadata_passthrough": {"create_time": n}}]

    assert distinct(lambda n: step(n, "failed")) == 1
    assert distinct(lambda n: step(n, f"{n} failed")) == 6
    assert distinct(lambda n: step(n, f"A benchmark.\nWall time: {n} seconds\nOutput:\n")) == 6


def test_a_tools_own_ids_are_progress():
    assert distinct(lambda n: chat(n, {}, json.dumps({"chunk_id": n, "duration_seconds": 1}))) == 6


def test_gemini_repeats_likewise_but_not_when_it_continues_a_long_answer():
    def turn(n, result, **more):
        call = {"functionCall": {"id": f"c{n}", "name": "run", "args": {}}, "thoughtSignature": str(n)}
        answer = {"functionResponse": {"id": f"c{n}", "name": "run", "response": result}}
        contents = [{"role": "model", "parts": [{"text": f"Attempt {n}"}, call]}, {"role": "user", "parts": [answer]}]
        return fingerprint({"contents": contents * (n + 1), **more}, "/v1/models/m:generateContent")

    assert len({turn(n, {"output": STAMPED[2](n, "failed")}) for n in range(6)}) == 1
    assert len({turn(n, {"id": n}) for n in range(6)}) == 6
    assert turn(0, {}, continuationToken="abc") == ""
