"""What the build wrote about this image, in /etc/kiln."""

from dataclasses import dataclass, field
from pathlib import Path

from kiln.errors import KilnError
from kiln.formats import schema
from kiln.formats import target as targets
from kiln.formats.features import Feature
from kiln.formats.schema import Json

FOLDER = Path("/etc/kiln")


@dataclass(frozen=True)
class Facts:
    image_id: str
    arm: str
    args: list[str]
    env: dict[str, str]
    target: targets.Target = targets.IMPLIED
    patches: list[str] = field(default_factory=list)  # without .patch
    marlin_types: list[str] | None = None  # of the Marlin that kiln compiled, if it did
    features: list[Feature] = field(default_factory=list)

    def has(self, feature: str) -> bool:
        return any(each["name"] == feature for each in self.features)


def read_json(path: Path) -> Json:
    try:
        value = schema.decode(path.read_bytes(), str(path))
    except OSError as error:
        raise KilnError(f"cannot read {path}: {error.strerror}") from error
    schema.check_version(value.get("schema", 1), 1, str(path))
    return value


def read(folder: Path = FOLDER) -> Facts:
    profile = read_json(folder / "profile.json")
    try:
        return Facts(
            (folder / "image-id").read_text().strip(),
            profile["arm"],
            profile["args"],
            profile["env"],
            targets.of(profile),
            profile.get("patches", []),
            profile.get("marlin_types"),
            profile.get("features", []),
        )
    except (OSError, KeyError) as error:
        raise KilnError(
            f"{folder} is not as the build left it ({error}); remove any mount over it"
        ) from error
