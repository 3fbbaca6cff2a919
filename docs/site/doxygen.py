"""Runs Doxygen on each part of the C++ and C interfaces, and tells Breathe where the XML is."""

import shutil
import subprocess
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.errors import ConfigError

HERE = Path(__file__).parent

# Each part has a page in docs/api. The paths are relative to include/.
PARTS = {
    "c": "qdelta.h",
    "core": "qdelta/core qdelta/cpu qdelta/cuda/executor.cuh qdelta/cuda/error.hpp",
    "reference": "qdelta/reference",
    "rules": "qdelta/rules",
    "check": "qdelta/check",
    "theory": "qdelta/theory",
    "memory": "qdelta/memory",
}


def parse_headers(app: Sphinx, config: Config) -> None:
    if not shutil.which("doxygen"):
        raise ConfigError("The API reference needs the program doxygen, which is not on the PATH.")
    settings = (HERE / "Doxyfile").read_text("utf-8")
    for part, sources in PARTS.items():
        xml = Path(app.doctreedir) / "doxygen" / part
        xml.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            ["doxygen", "-"],
            input=f'{settings}\nINPUT = {sources}\nXML_OUTPUT = "{xml}"\n',
            encoding="utf-8",
            cwd=HERE.parents[1] / "include",
            check=True,
        )
        config.breathe_projects[part] = str(xml)


def setup(app: Sphinx) -> None:
    app.connect("config-inited", parse_headers)
