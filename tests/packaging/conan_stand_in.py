"""Makes a Conan package of an installed folder of headers."""

from pathlib import Path

from conan import ConanFile
from conan.tools.files import copy


class StandIn(ConanFile):
    package_type = "header-library"

    def package(self) -> None:
        folder = Path(self.conf.get("user.stand_in:folder"))
        copy(self, "*", folder, Path(self.package_folder, "include", folder.name))
