"""Which column of a table marks answers as good or bad, and what its values mean."""

from typing import NamedTuple

from dschat.utils.data.columns import (
    ALL_RATINGS,
    BAD_LABELS,
    BAD_RATINGS,
    BAD_WORDS,
    GOOD_LABELS,
    GOOD_RATINGS,
    LABEL_NAMES,
    NO_RATINGS,
    RATING_NAMES,
    ColumnSurvey,
    column_key,
)
from dschat.utils.errors import UserError


class Labels(NamedTuple):
    """The values are as `spelled_label` gives them."""

    column: str | None = None
    bad: set[str] = BAD_LABELS
    unrated: set[str] = NO_RATINGS


def find_labels(
    columns: ColumnSurvey, given: str | None, chosen: str | None, rejected: str | None, needs_answers: bool
) -> Labels:
    """Finds the column that marks answers as good or bad. A column with other values, such as classes, does not."""
    column = None
    if given:
        column = columns.given("--label_column", given)
    elif given is None and not rejected:
        of_thumbs = [column for column in columns.present(RATING_NAMES) if _holds_only_ratings(columns, column)]
        column = columns.first_filled([*of_thumbs, *LABEL_NAMES])
    if not column or column == chosen or not needs_answers:
        return Labels()
    if _holds_only_ratings(columns, column):
        return Labels(column, BAD_RATINGS)
    labels = columns.labels[column_key(column)]
    others = sorted(labels - GOOD_LABELS - BAD_LABELS)
    if others and (given or labels & BAD_WORDS):
        raise UserError(
            f"{columns.name}: the column {column!r} seems to mark good and bad answers, but holds {others[0]!r:.40}. "
            "Use true and false in it, or pass --label_column '' to train on the bad ones too."
        )
    return Labels() if others else Labels(column)


def _holds_only_ratings(columns: ColumnSurvey, column: str) -> bool:
    """In a column that is merely called label, words such as positive are more likely classes."""
    labels = columns.labels[column_key(column)] - NO_RATINGS
    is_labels_alone = column_key(column) == "label" and not labels <= GOOD_LABELS | BAD_LABELS
    return bool(labels) and labels <= GOOD_RATINGS | BAD_RATINGS and not is_labels_alone


def find_ratings(columns: ColumnSurvey, given: str | None, rejected: str | None) -> Labels:
    """Finds the column of thumbs, for a step that needs one. Pairs need none."""
    if given:
        candidates = [columns.given("--label_column", given)]
    elif columns.holds(rejected):
        return Labels()
    else:
        candidates = [column for column in columns.present(RATING_NAMES) if columns.holds(column)]
    if not candidates:
        raise UserError(
            f"{columns.name} has no field that marks answers as good or bad, and no pairs. Looked for: "
            f"{', '.join(RATING_NAMES)}. Found: {columns.listing()}. Name it with --label_column."
        )
    labels = {column: columns.labels[column_key(column)] for column in candidates}
    others = {column: sorted(labels[column] - ALL_RATINGS) for column in candidates}
    usable = [column for column in candidates if not others[column]]
    if not usable:
        raise UserError(
            f"{columns.name}: the column {candidates[0]!r} must mark each answer as good or bad, but holds "
            f"{others[candidates[0]][0]!r:.40}. Use true and false in it, or name another with --label_column."
        )
    if len(usable) > 1:
        raise UserError(f"{columns.name} has both {usable[0]!r} and {usable[1]!r}. Choose one with --label_column.")
    (column,) = usable
    if labels[column] & {"0", "0.0"} and labels[column] & {"-1", "-1.0"}:
        return Labels(column, BAD_RATINGS, NO_RATINGS | {"0", "0.0"})  # Between 1 and -1, a zero is no vote.
    return Labels(column, BAD_RATINGS)
