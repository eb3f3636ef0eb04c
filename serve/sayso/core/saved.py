"""Saved questions. A model's fits hold their text, so a request need only name them."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from sayso.core.decision import Content, Kind, Question


class Wording(BaseModel):
    """One wording of a saved question, and its fit. `type`, `instructions` and `criteria` are as in a request."""

    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)

    type: Kind
    instructions: Content | None
    criteria: dict[str, Content | None] | list[Content]
    fit: str | None = Field(None, description="The x_fit of its answers. A classifier's own question may have none.")
    fit_id: str | None = Field(None, description="The x_fit_id of its answers.")
    date: str | None = Field(None, description="When the fit was made, if it says so.")
    threshold: dict[str, float] | None = Field(None, description="Without one, its answers have no x_act.")
    has_gate: bool = Field(False, description="Whether the fit can tell that a state is unlike its rows.")
    scores: dict[str, Any] | None = Field(None, description="What the fit scored on rows that chose nothing.")
    teacher: str | None = Field(
        None, description="The model that labelled its rows. Its scores and threshold are then of agreement."
    )

    def question(self, name: str) -> Question:
        criteria = self.criteria
        options = criteria if isinstance(criteria, dict) else {str(at): level for at, level in enumerate(criteria)}
        return Question(name, self.type, self.instructions, dict(options))


class SavedQuestion(Wording):
    """A question that may be asked by `name`, in its newest wording."""

    name: str
    model: str = Field(description="The model or route to ask.")
    earlier: list[Wording] = Field(description="The older wordings that are still served, newest first.")
