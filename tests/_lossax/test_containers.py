import decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from _lossax.checks import as_array, as_arrays

CLEAN = np.array([[1.0, 0.0, 2.5], [0.0, 3.0, -1.0]])
FRAME = pd.DataFrame(CLEAN, columns=["flag", "count", "size"])

FORMS = {
    "frame": FRAME,
    "mixed_columns": FRAME.astype({"flag": bool, "count": "uint8"}),
    "nullable_columns": FRAME.astype({"flag": "boolean", "count": "Int64", "size": "Float32"}),
    "repeated_labels": FRAME.astype({"flag": bool}).set_axis(["a", "a", "b"], axis=1),
    "sparse_columns": FRAME.astype(pd.SparseDtype(float, 0)),
    "series_of_rows": pd.Series(list(CLEAN)),
    "records": FRAME.astype({"flag": bool}).to_records(index=False),
    "csr": scipy.sparse.csr_matrix(CLEAN),
    "coo": scipy.sparse.coo_array(CLEAN),
    "dok": scipy.sparse.dok_matrix(CLEAN),
    "lists": CLEAN.tolist(),
    "list_of_tuples": [tuple(row) for row in CLEAN],
    "objects": CLEAN.astype(object),
    "decimals": [[decimal.Decimal(x) for x in row] for row in CLEAN],
    "nothing_masked": np.ma.array(CLEAN, mask=False),
    "big_endian": CLEAN.astype(">f4"),
    "bfloat16": CLEAN.astype(jnp.bfloat16),
}

FAULTS = {
    "text_column": (FRAME.assign(kind=["a", "b"]), "column 'kind' of x of `data`.*'a'"),
    "date_column": (FRAME.assign(day=pd.to_datetime([0, 1])), "column 'day'.*Timestamp"),
    "missing": (FRAME.assign(n=pd.array([1, None], "Int64")), "column 'n'.*missing"),
    "none": ([1.0, None], "NoneType"),
    "text": (np.array(["1", "2"]), "must hold numbers"),
    "durations": (np.array([1, 2], "m8[s]"), "must hold numbers"),
    "a_path": ("data.npz", "'data.npz'"),
    "a_generator": ((row for row in CLEAN), "generator"),
    "ragged_lists": ([[1, 2], [3]], "differ in length"),
    "ragged_series": (pd.Series([[1, 2], [3]]), "differ in length"),
    "masked": (np.ma.masked_equal(CLEAN, 0), "masked entries"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_array(form):
    array, labels = as_arrays((FORMS[form], pd.Series([0, 1])), "`data`")
    assert type(array) is type(labels) is np.ndarray
    np.testing.assert_array_equal(jnp.asarray(array, jnp.float32), CLEAN)


@pytest.mark.parametrize("fault", FAULTS)
def test_what_is_no_number_is_named(fault):
    value, message = FAULTS[fault]
    with pytest.raises((TypeError, ValueError), match=message):
        as_arrays({"x": value}, "`data`")


def test_arrays_are_not_copied_and_a_list_of_them_is_a_tree():
    pair = [CLEAN, jnp.zeros(2)]
    assert all(a is b for a, b in zip(as_arrays(pair, "`data`"), pair, strict=True))


def test_a_sparse_matrix_can_be_converted_a_few_rows_at_a_time():
    matrix = as_array(FORMS["coo"], "`data`", keep_sparse=True)
    assert scipy.sparse.issparse(matrix)
    np.testing.assert_array_equal(as_array(matrix[1:], "`data`"), CLEAN[1:])
