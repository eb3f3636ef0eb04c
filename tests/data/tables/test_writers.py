"""Tables that are written as their rows arrive."""

import pyarrow
import pytest
from pyarrow import parquet

from sayso.data.tables import writers
from sayso.errors import ModelChangedError


@pytest.mark.parametrize("count", [1, 256, 300])
@pytest.mark.parametrize("typed", [[], [pyarrow.table({"id": pyarrow.array(range(1000), "int16")})]])
def test_a_parquet_file_keeps_every_row_that_came_before_an_error(tmp_path, count, typed):
    def rows():
        yield from ([at] for at in range(count))
        raise ModelChangedError

    with (path := tmp_path / "out.parquet").open("wb") as file, pytest.raises(ModelChangedError):
        writers.write_parquet(file, writers.arrow_tables({"id": "int64"}, rows(), typed))
    assert parquet.read_table(path)["id"].to_pylist() == list(range(count))
