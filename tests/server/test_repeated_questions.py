"""A question that a dialect has read before is not taken for one that is only like it."""


async def test_the_choices_keep_their_order_their_types_and_their_name(client):
    async def asked(name, values):
        question = {"type": "choice", "name": name, "instructions": "Which?", "choices": [{"value": v} for v in values]}
        [answer] = (await client.post("/v1/decisions", json={"input": "A.", "questions": [question]})).json()["answers"]
        return answer["name"], [each["value"] for each in answer["probabilities"]]

    for case in [("a", [True, "x"]), ("a", ["true", "x"]), ("a", ["x", True]), (None, ["x", True])] * 2:
        assert repr(await asked(*case)) == repr(case)
    for options in [["x", "y"], ["y", "x"]] * 2:
        response = await client.post("/v1/decide", json={"kind": "choice", "question": "Which?", "options": options})
        assert response.json()["options"] == options
