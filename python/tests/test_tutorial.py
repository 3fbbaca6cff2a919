"""The tutorial's code runs, and the answers that it states are those that the code gives."""

import doctest
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "tutorial" / "tutorial.md").read_text("utf-8")
STEPS = re.findall(r"^## (\d+)\. (.*?)(?=^## )", PAGE, re.S | re.M)
NUMBER = r"-?\d+\.?\d*"


def blocks(text, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", text, re.S | re.M)


def test_the_code_runs_and_prints_what_the_page_shows():
    names = {}
    runner = doctest.DocTestRunner(verbose=False)
    for language, code in blocks(PAGE, "python|pycon"):
        if language == "python":
            exec(code, names)
        else:
            session = doctest.DocTestParser().get_doctest(code, names, "tutorial.md", None, 0)
            runner.run(session, clear_globs=False)
            names = session.globs
    assert runner.tries == PAGE.count("\n>>> ") > 0
    assert runner.failures == 0


@pytest.mark.parametrize(("number", "text"), STEPS, ids=[number for number, _ in STEPS])
def test_a_step_ends_with_an_exercise_whose_code_prints_its_answer(number, text):
    ending = re.search(rf"\*\*Exercise {number}\.\*\*.*<details>(.*)</details>\s*$", text, re.S)
    assert ending
    answer = ending[1].replace("−", "-")
    [(_, code)] = blocks(answer, "pycon")
    output = " ".join(example.want for example in doctest.DocTestParser().get_examples(code))
    stated = set(map(float, re.findall(rf"\*\*({NUMBER})\*\*", answer)))
    assert stated
    assert stated <= set(map(float, re.findall(NUMBER, output)))


def test_the_cpp_is_part_of_an_example_that_is_compiled():
    [(_, code)] = blocks(PAGE, "cpp")
    example = (ROOT / "examples" / "prompt_then_decode.cpp").read_text("utf-8")
    assert " ".join(code.split()) in " ".join(example.split())
