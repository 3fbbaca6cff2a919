"""The Conan 2 recipe for the headers: `conan create . -s compiler.cppstd=20`."""

import re
from pathlib import Path

from conan import ConanFile
from conan.tools.build import check_min_cppstd
from conan.tools.files import copy


class Qdelta(ConanFile):
    name = "qdelta"
    description = "Linear attention, DeltaNet, Gated DeltaNet and Q-Delta"
    license = "MIT"
    package_type = "header-library"
    settings = "compiler"
    requires = "eigen/[>=3.4 <6]", "xsimd/[>=8.1 <15]"
    exports_sources = "include/qdelta/*", "LICENSE"
    no_copy_source = True

    def set_version(self) -> None:
        config = Path(self.recipe_folder, "include/qdelta/core/config.hpp").read_text("utf-8")
        self.version = ".".join(re.findall(r"#define QDELTA_VERSION_\w+ (\d+)", config))

    def validate(self) -> None:
        check_min_cppstd(self, 20)

    def package_id(self) -> None:
        self.info.clear()

    def package(self) -> None:
        copy(self, "include/*", self.source_folder, self.package_folder)
        copy(self, "LICENSE", self.source_folder, Path(self.package_folder, "licenses"))

    def package_info(self) -> None:
        self.cpp_info.bindirs = []
        self.cpp_info.libdirs = []
