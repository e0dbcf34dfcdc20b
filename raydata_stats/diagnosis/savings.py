"""Common ways to make a loader's own work cheaper, for when more workers cannot help."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from raydata_stats.diagnosis.hotspots import Hotspot, hotspots
from raydata_stats.diagnosis.runs import unit
from raydata_stats.stats.telemetry import RunStats

_OPENS = (
    r"(?<!Image\.)\bopen$|File(\.(__init__|__exit__|close))?$|\.connect$"
    r"|^(numpy|np)\.load$|^memmap\.|^pandas\.read_"
)
_DECODES = r"Image(File)?\.(open|load|convert|resize)$|imread|imdecode|decode_(jpeg|image)|read_image|resize"


class Saving(NamedTuple):
    applies: Callable[[RunStats, list[Hotspot]], bool]
    """Takes the hotspots of the stages that work a sample at a time."""
    text: str


def _share(spots: list[Hotspot], calls: str) -> float:
    return sum(spot.share for spot in spots if re.search(calls, spot.call or "", re.IGNORECASE))


def _decodes_and_shrinks(_: RunStats, spots: list[Hotspot]) -> bool:
    shrinks = any("resize" in f"{spot.function} {spot.call} {spot.source}".lower() for spot in spots)
    return shrinks and _share(spots, _DECODES) >= 0.4


SAVINGS = {
    "open once": Saving(
        lambda _, spots: _share(spots, _OPENS) >= 0.2,
        "A file is opened for each sample. If samples share it, open it on first use and keep it; "
        "if not, pack them into a few large files.",
    ),
    "decode small": Saving(
        _decodes_and_shrinks,
        "Images are decoded whole and then shrunk. A JPEG can be decoded at a half to an eighth of its size: "
        'call image.draft("RGB", size) after Image.open, or store smaller images.',
    ),
    "send bytes": Saving(
        lambda run, _: any(stage.has_float_images for stage in run.stages),
        "The batches hold float32 images. As uint8 they are a quarter of the size to make and pass on: "
        "convert and normalise them in the step.",
    ),
    "tokenise batches": Saving(
        lambda _, spots: _share(spots, r"tokeniz|^tok\w*\.encode") >= 0.3,
        "Text is tokenised a sample at a time. Tokenise a whole batch in one call, as in a collate_fn, "
        "or the whole dataset once.",
    ),
}


def savings(run: RunStats) -> list[str]:
    """What would help, in words. Hotspots' shares are taken over all stages that work on samples."""
    stages = [stage for stage in run.stages if unit(run, stage) != "batch"]
    work = sum(stage.work for stage in run.stages) or 1.0
    spots = [
        replace(spot, share=spot.share * stage.work / work) for stage in stages for spot in hotspots(stage)
    ]
    return [saving.text for saving in SAVINGS.values() if saving.applies(run, spots)]
