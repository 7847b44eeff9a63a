"""A new domain in twenty lines: regular expressions from a description.

python examples/regex_domain.py [MODEL]
"""

import re
import sys

import dspy

from aupair_dspy import AuPair, Domain, Verdict, check_domain
from aupair_dspy.local import LocalLM


class Regex(Domain):
    outputs = ("pattern",)

    def extract(self, prediction):
        return {"pattern": prediction.pattern.strip().strip("`")}

    def verify(self, inputs, prediction):
        return self.attempt(prediction.pattern, inputs["matches"], inputs["rejects"])

    def score(self, example, prediction):
        return self.attempt(prediction.pattern, example.matches + example.more_matches, example.rejects)

    def attempt(self, pattern, matches, rejects):
        try:
            wrong = [text for text in matches + rejects if bool(re.fullmatch(pattern, text)) != (text in matches)]
        except (re.error, OverflowError) as error:
            return Verdict(0.0, f"It does not compile: {error}")
        return Verdict(1 - len(wrong) / len(matches + rejects), f"Wrong on {wrong}" if wrong else "", not wrong)


KINDS = {"digits": (r"\d", "01234"), "capital letters": ("[A-Z]", "ABXYZ"), "small letters": ("[a-z]", "abxyz")}
examples = [
    dspy.Example(
        task=f"{words} {count} {kind}",
        matches=[text[:count]],
        rejects=[text[: count - 1], "-" * count] + ([text[: count + 1]] if words == "exactly" else []),
        more_matches=[text[-count:]] + ([text * 2] if words == "at least" else []),
        pattern=f"{unit}{{{count}{comma}}}",
    ).with_inputs("task", "matches", "rejects")
    for count in (2, 3, 4)
    for words, comma in (("exactly", ""), ("at least", ","))
    for kind, (unit, text) in KINDS.items()
]
check_domain(Regex(), examples)

dspy.configure(lm=dspy.LM(sys.argv[1]) if sys.argv[1:] else LocalLM(max_tokens=32))
program = dspy.Predict(dspy.Signature("task -> pattern", "Write a regular expression."))
compiled = AuPair(Regex(), n=3, max_calls=120).compile(program, trainset=examples[:12])
print(compiled.summary, compiled.evaluate(examples[12:]), sep="\n\n")
