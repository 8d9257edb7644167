"""Validation of the result tables that plots take."""

from collections.abc import Sequence

import pandas as pd


def check_table(table: pd.DataFrame, required_columns: Sequence[str], function_name: str) -> None:
    """Raise `ValueError` unless `table` has rows, and the `required_columns` of the result of `function_name`."""
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"`table` must be a DataFrame from `{function_name}`, not {type(table).__name__}.")
    missing_columns = [name for name in required_columns if name not in table.columns]
    if missing_columns:
        raise ValueError(f"`table` lacks the columns {missing_columns}. Pass the result of `{function_name}`.")
    if table.empty:
        raise ValueError(f"`table` has no rows. Pass at least one row of the result of `{function_name}`.")
