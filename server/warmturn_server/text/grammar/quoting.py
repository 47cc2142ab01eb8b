"""Rewrites a Lark grammar so that it matches its own texts as they stand, escaped, inside a JSON string.

In its terminals, each character that JSON escapes is replaced by its escape. All escapes begin alike, and llguidance's
lexer never backs up: it would take the backslash of a line break as more of `/.*/`. So the rules become one terminal.
"""

import json
import re
import warnings
from graphlib import CycleError, TopologicalSorter

_ESCAPES = {'"': '"', "\\": r"\\", "\n": "n", "\r": "r", "\t": "t"}
_WORDS = re.compile(
    r"""(?P<comment>(?://|\#)[^\n]*|->[ \t]*\w+)
    |%import[ \t]+common\.(?P<common>\w+)(?:[ \t]*->[ \t]*(?P<alias>\w+))?
    |(?P<first>"(?:[^"\\\n]|\\.)*+")(?:[ \t]*\.\.[ \t]*(?P<last>"(?:[^"\\\n]|\\.)*+"))?(?P<any_case>i\b)?
    |/(?P<regex>(?:[^/\\\n]|\\.)++)/(?P<flags>[a-z]*)
    |(?:[?!](?=[a-z_]\w*+[ \t]*+:))?(?P<name>[A-Za-z_]\w*+)(?P<defined>[ \t]*+:)?
    |(?P<directive>%\w+|<|\][ \t]*:)""",
    re.VERBOSE,
)
_ATOMS = re.compile(
    r"""(?P<syntax>\(\?P?<\w+>|\(\?[a-z-]*[:)]|\{\d*,?\d*\}|\\[bBAz]|[()|*+?^$])
    |\[\^?\]?(?:\[:\w+:\]|\\.|[^]\\])*+\]|\\[pPxu]\{[^}]*\}|\\x..|\\u....|\\[pP]?.|.""",
    re.VERBOSE | re.DOTALL,
)
# Those of Lark's common terminals that have a character to escape.
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
}


def as_one_terminal(source: str) -> str:
    """Returns a grammar whose rules are one terminal, if they can be. No text is then lost to a greedy lexer."""
    return "start: RULE_START\n" + _WORDS.sub(_as_terminal, source) if _is_regular(source) else source


def in_json_string(source: str) -> str:
    """Returns the grammar of the same texts with JSON's escapes, and without the quotes around them.

    If its rules cannot be one terminal, and its lexer could take an escape wrongly, it is the grammar of any text.
    """
    risks = (word["directive"] == "%json" or r"|\\" in _rewrite(word) for word in _WORDS.finditer(source))
    if not _is_regular(source) and any(risks):
        return f"start: /{_escaping('.*', 's')}/"
    return _WORDS.sub(_rewrite, as_one_terminal(source))


def _is_regular(source: str) -> bool:
    """Returns whether a grammar is plain rules, of which none leads back to itself."""
    uses, rule = TopologicalSorter[str](), ""
    for word in _WORDS.finditer(source):
        if word["directive"]:
            return False
        if word["defined"]:
            rule = word["name"]
        elif word["name"]:
            uses.add(rule, word["name"])
    try:
        uses.prepare()
    except CycleError:
        return False
    return True


def _as_terminal(found: re.Match[str]) -> str:
    if not (name := found["name"]):
        return "" if found["comment"] else found[0]
    return (name if name.isupper() else f"RULE_{name.upper()}") + ":" * bool(found["defined"])


def _rewrite(found: re.Match[str]) -> str:
    if found["common"] in _COMMON:
        return f"{found['alias'] or found['common']}: /{_escaping(_COMMON[found['common']], '')}/"
    if found["regex"]:
        return f"/{_escaping(found['regex'], found['flags'])}/{found['flags']}"
    if not found["first"]:
        return found[0]
    try:
        texts = [json.loads(found[name], strict=False) for name in ("first", "last") if found[name]]
    except ValueError:  # the compiler says what is wrong with it
        return found[0]
    if found["last"]:
        span = "-".join(rf"\x{{{ord(text[:1] or ' '):x}}}" for text in texts)
        return f"/{_either(f'[{span}]', [own for own in _ESCAPES if texts[0] <= own <= texts[1]])}/"
    return json.dumps(json.dumps(texts[0], ensure_ascii=False)[1:-1], ensure_ascii=False) + (found["any_case"] or "")


def _escaping(regex: str, flags: str) -> str:
    dot_matches_all = re.DOTALL if "s" in flags or re.search(r"\(\?[a-z]*s", regex) else re.NOFLAG

    def rewrite(atom: re.Match[str]) -> str:
        if atom["syntax"] or atom[0].isalnum():
            return atom[0]
        try:
            with warnings.catch_warnings(action="ignore"):  # which would log the text
                matches = re.compile(atom[0], dot_matches_all).fullmatch
        except re.error:  # a class that only Rust has, such as \p{L}
            return _either(atom[0], [])
        return _either(atom[0], [character for character in _ESCAPES if matches(character)])

    return _ATOMS.sub(rewrite, regex)


def _either(atom: str, escaped: list[str]) -> str:
    """Returns a regex for the atom's characters that JSON leaves alone, or the escape of one of `escaped`."""
    inner = r"\s\S" if atom == "." else atom if atom[0] in "[\\" else rf"\x{{{ord(atom):x}}}"
    return "(?:" + "|".join([rf'[{inner}&&[^"\\\x00-\x1f]]', *(rf"\\{_ESCAPES[own]}" for own in escaped)]) + ")"
