"""A folder's slides as rows of a list, for the report and the viewer."""

from collections.abc import Mapping
from dataclasses import dataclass

from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.results.predictions import FINDINGS_COLUMNS, PredictionTable


@dataclass(frozen=True)
class Case:
    """`probabilities` are by class. `label` and `fold` are empty where there is none.

    `findings` holds the slide's numbers about lesions, by column, as far as they were measured.
    """

    slide: str
    patient: str
    prediction: str
    probabilities: dict[str, float]
    prediction_set: str
    label: str
    fold: str
    flags: str
    has_page: bool
    findings: dict[str, float]

    @property
    def is_wrong(self) -> bool:
        return bool(self.label) and self.label != self.prediction


def read_cases(folder: OutputFolder, labels: Mapping[str, str] | None = None) -> list[Case]:
    table, scored = PredictionTable.read(folder.table("predictions")), set(folder.scored_slides())
    flags = {"unlike_training": "unlike the training cohort", "in_training": "was in training"}
    return [
        Case(
            slide=row["slide"],
            patient=row["patient"],
            prediction=row["prediction"],
            probabilities={name: float(row[f"p_{name}"]) for name in table.classes},
            prediction_set=row["prediction_set"],
            label=labels.get(row["slide"], "") if labels else row.get("label", ""),
            fold=row.get("fold", ""),
            flags="; ".join(text for name, text in flags.items() if row.get(name) == "True"),
            has_page=row["slide"] in scored,
            findings={name: float(row[name]) for name in FINDINGS_COLUMNS if row.get(name)},
        )
        for row in table.rows
    ]
