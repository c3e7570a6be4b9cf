"""Hypothesis strategies for GLM's calls, and for schemas with values that fit them."""

import json

from hypothesis import strategies as st

from tests.vllm.tool_calls.glm_output import TAGS, TOOLS

sizes = st.lists(st.integers(1, 40), min_size=1, max_size=2)
plain = st.text(st.sampled_from('ab \n"\\<>/{é\U0001f525\x00'), max_size=8)
# Words between the tags, since a value that spells out the end of one argument and the start of the next
# is the same text as two arguments.
tagged = st.lists(st.sampled_from(TAGS) | plain, max_size=4).map(" and so ".join)


def calls_with(strings):
    by_type = {"string": strings, "integer": st.integers(), "array": st.lists(strings, max_size=2)}
    return st.lists(
        st.one_of(
            st.tuples(
                st.just(name),
                st.fixed_dictionaries({}, optional={k: by_type[v["type"]] for k, v in TOOLS[name].items()}),
            )
            for name in ("bash", "write", "now")
        ),
        min_size=1,
        max_size=3,
    )


def _is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


_LOOKALIKES = ["00420", "40_771", "+5", ".5", "1.", "1.10", "1e3", "-0", " 5", "5\n", "NaN", "-Infinity"]
_LOOKALIKES += ["True", "None", "NULL", "null ", "\u0663", "[1,]", "{'a': 1}", "[1e999]", '"quoted"']
# Where a string and another type are both allowed, these can only be strings.
_only_strings = st.sampled_from(_LOOKALIKES) | (plain | tagged).filter(lambda text: not _is_json(text))
_strings = _only_strings | st.sampled_from(["3", "2.5", "true", "null", "[]", '{"a": 1}'])
_floats = st.floats(allow_nan=False, allow_infinity=False)
_scalars = st.none() | st.booleans() | st.integers() | _floats | _strings
_json = st.recursive(
    _scalars, lambda each: st.lists(each, max_size=2) | st.dictionaries(plain, each, max_size=2), max_leaves=3
)
_BY_TYPE = {
    "null": st.none(),
    "boolean": st.booleans(),
    "integer": st.integers(),
    "number": _floats,
    "array": st.lists(_json, max_size=2),
    "object": st.dictionaries(plain, _json, max_size=2),
    "string": _strings,
}


def _refer(draw, schema, definitions):
    name = f"a/b~{len(definitions)}"
    if draw(st.booleans()):
        definitions[name] = schema
        return {"$ref": "#/$defs/" + name.replace("~", "~0").replace("/", "~1")}
    definitions[name] = {"$anchor": f"anchor{len(definitions)}", "allOf": [schema]}
    return {"$ref": "#" + definitions[name]["$anchor"]}


def _wrap(draw, schema, definitions):
    """The same schema, said in another way."""
    for way in draw(st.lists(st.sampled_from(["allOf", "anyOf", "oneOf", "$ref"]), max_size=2)):
        if way == "$ref":
            schema = _refer(draw, schema, definitions)
        else:
            schema = {way: draw(st.permutations([schema, {"title": "t"} if way == "allOf" else False]))}
    return schema


def _value(draw, definitions):
    """A value, and a schema under which no other value is written in the same way."""
    name, other = draw(st.permutations(list(_BY_TYPE)))[:2]
    form = draw(st.sampled_from(["type", "const", "enum", "types", "anyOf", "both", "any"]))
    shared = name == "string" and form in ("types", "anyOf", "any")
    value = draw(_only_strings if shared else _BY_TYPE[name])
    schema = {
        "type": {"type": name},
        "const": {"const": value},
        "enum": {"enum": [value, "other", 123456.75]},
        "types": {"type": [other, name]},
        "anyOf": {"anyOf": [{"type": other}, {"type": name}]},
        "both": {"allOf": [{"type": [other, name]}, {"type": name}]},
        "any": {},
    }[form]
    return value, _wrap(draw, schema, definitions)


@st.composite
def schemas_and_arguments(draw):
    """A tool's schema, and arguments that fit it."""
    definitions, arguments, schema = {}, {}, {"type": "object", "properties": {}, "patternProperties": {}}
    for key in draw(st.lists(st.sampled_from(["a", "b-c", "d.e", "\u00e9", "two words"]), unique=True)):
        arguments[key], own = _value(draw, definitions)
        place = draw(st.sampled_from(["properties", "patternProperties", "additionalProperties"]))
        if place == "additionalProperties" and place not in schema:
            schema[place] = own
        elif place == "patternProperties":
            schema[place][f"^{key}$"] = own
        else:
            schema["properties"][key] = own
    if union := draw(st.sampled_from([None, "oneOf", "anyOf", "if"])):
        # Another branch gives the same keys other types, and `op`, wherever it stands, chooses.
        rival = {key: {"type": "integer" if isinstance(v, str) else "string"} for key, v in arguments.items()}
        rival = {"properties": rival | {"op": {"const": "rival"}}}
        schema["properties"]["op"] = {"const": "ours"}
        arguments = dict(draw(st.permutations([*arguments.items(), ("op", "ours")])))
        if union == "if":
            schema = {"if": {"properties": {"op": {"const": "ours"}}}, "then": schema, "else": rival}
        else:
            schema = {union: draw(st.permutations([_wrap(draw, schema, definitions), rival]))}
    return {**_wrap(draw, schema, definitions), "$defs": definitions}, arguments
