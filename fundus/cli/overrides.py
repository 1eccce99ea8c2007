"""Split a command line into jobs, keeping paths and names out of the reach of Hydra's grammar."""

import itertools
import os
import re
from dataclasses import dataclass
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from fundus.core.errors import UserError
from fundus.core.files import compute_fingerprint

# Taken as the shell passed them.
_VERBATIM = re.compile(
    r"out|bundle|run|init|images|predictions|runs|encoding|backbone\.(name|weights|licence)|logger\.(name|group|project|entity)"
    r"|(datamodule|external)\.(path|images|save_to|encoding|patient_pattern|columns\.\w+|label_map\..+)"
    r"|(datamodule|external)\.(tab|path_pattern|rules\..+|ungradable|test_site|test_after|split_from)"
    r"|target\.path|launcher\.file|study|name|external_name|(path|patient)_pattern"
)
# Lists and maps in which `no`, `010` and `1.50` are text.
_NAMES = re.compile(
    r"classes|readers|subgroups|color_by|model\.classes|(datamodule|external)\.(findings|label_map|rules|sides|own_ids)"
    r"|table|random_start|roles|reviewers|graders|diagnoses|signs"
)
# Values that could name a place or a person.
_PRIVATE = re.compile(
    r"out|init|backbone\.weights|readers|subgroups|target\.path|datamodule\.(path|images|save_to|patient_pattern|columns|label_map|findings)\b.*"
    r"|datamodule\.(tab|path_pattern|rules|ungradable|sides|test_site|split_from|cohorts|own_ids)\b.*"
)
# Arguments of the user's own classes, whose text could name a place or a person too.
_USER_ARGUMENT = re.compile(
    r"(?!.*_target_$)((loss|mixing|metrics|callbacks)\..+"
    r"|datamodule\.(?!(plant|cameras|view|encoding|exclude_poor|date_order|test_after|split_method|missing_ids"
    r"|id_format)$).+)"
)
_SCALAR = re.compile(r"[\d.e+-]+|true|false|null", re.IGNORECASE)
_DISABLED_CHOICES = {"logger": "csv", "callbacks": "none", "mixing": "none"}
# Keys that the user's own classes define, so they need no + in front. The schema rejects an unknown one.
_OPEN_KEYS = re.compile(
    r"\+*((trainer|logger|loss|mixing|metrics|callbacks)\..+"
    r"|datamodule\.(_target_|folds?|split_seed|(test|val)_fraction|batch_size|num_workers|max_lost|limit\.\w+))"
)
# Keys that hold a source of their own.
NESTED = re.compile(r"(against|datamodule\.cohorts\.[\w-]+)(?=\.|$)")


@dataclass(frozen=True)
class Override:
    target: str  # the key, with any + or ~ in front
    text: str | None
    swept: bool = False

    @property
    def key(self) -> str:
        return self.target.lstrip("+~")

    @property
    def literal(self) -> bool:
        """Whether this is set after Hydra has composed the rest."""
        key = NESTED.sub("datamodule", self.key, 1)
        return self.text is not None and bool(
            NESTED.fullmatch(self.key) or _VERBATIM.fullmatch(key) or _NAMES.fullmatch(key)
        )

    @property
    def value(self) -> Any:
        text = self.text or ""
        if text == "null":
            return None
        if _NAMES.fullmatch(self.key) and text.startswith(("[", "{")):
            spaced = re.sub(r"""("[^"]*"|'[^']*')|:""", lambda found: found[1] or ": ", text)  # Hydra's {a:b}
            try:
                return yaml.load(spaced if text[0] == "{" else text, yaml.BaseLoader)
            except yaml.YAMLError:
                raise UserError(f"Cannot read {self}. Write a list as [a, b] and a map as {{a: b}}.") from None
        return text[1:-1] if re.fullmatch(r"""(['"]).*\1""", text) else text

    @property
    def title(self) -> str:
        """Fit for a folder's name and for a logger: what is private or awkward becomes a hash."""
        if self.text is None:
            return self.target
        is_private = _PRIVATE.fullmatch(self.key) or (
            _USER_ARGUMENT.fullmatch(self.key) and not _SCALAR.fullmatch(self.text)
        )
        plain = not is_private and re.fullmatch(r"[\w.,+\[\]-]{1,60}", self.text)
        key = re.sub(r"(?<=label_map)\..*|(?<=rules)\..*|(?<=cohorts)\..*", "", self.key)
        return f"{key}={self.text if plain else compute_fingerprint(self.text)[:8]}"

    def __str__(self) -> str:
        return self.target if self.text is None else f"{self.target}={self.text}"


def expand(arguments: list[str], sweep: bool) -> list[list[Override]]:
    """Each job's overrides. Of two for one key, the later counts."""
    options = {}
    for argument in arguments:
        target, equals, text = argument.partition("=")
        if not equals and not target.startswith("~"):
            raise UserError(f"{argument!r} is not of the form key=value. Put quotes around a value with spaces.")
        override = Override(*_respelled(target, text)) if equals else Override(target, None)
        target = override.target
        texts = list(dict.fromkeys(_alternatives(override, sweep)))
        if len(texts) > 1 and not sweep:
            raise UserError(f"{argument} has several values. Write a list as [a,b]. Add -m for train to sweep them.")
        options[override.key] = [Override(target, text, len(texts) > 1) for text in texts]
    return [list(job) for job in itertools.product(*options.values())]


def _respelled(target: str, text: str) -> tuple[str, str]:
    """Hydra's own way to name its launchers works too, as does a + before a key that a stage has already."""
    if target in _DISABLED_CHOICES and text == "null":
        return target, _DISABLED_CHOICES[target]
    if target == "hydra/launcher":
        return "launcher", {"submitit_slurm": "slurm", "basic": "local"}.get(text, text)
    own = re.fullmatch(r"\+*(?:hydra\.)?(launcher\.(?!file$|parallel$).+)|\+(recipe\.stages\..+)", target)
    if own:
        return f"++{own[1] or own[2]}", text
    return f"++{target.lstrip('+')}" if _OPEN_KEYS.fullmatch(target) else target, text


def _alternatives(override: Override, sweep: bool) -> list[Any]:
    text = override.text
    if text is None:
        return [None]
    if override.literal:
        if not sweep or re.fullmatch(r"out|.*_pattern", override.key) or os.path.exists(text):
            return [text]
        return re.findall(r"""(?:\[[^\]]*\]|\{[^}]*\}|"[^"]*"|'[^']*'|[^,])+""", text) or [text]
    try:
        parsed = OverridesParser.create().parse_overrides([str(override)])[0]
        return list(parsed.sweep_string_iterator()) if parsed.is_sweep_override() else [text]
    except HydraException as error:
        raise UserError(f"Cannot read {override}: {str(error).splitlines()[0]}") from None
