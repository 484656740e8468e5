import jax
import pytest

from benchmarks.speed import Bench, traffic


def test_adam_exchanges_one_gradient():
    if jax.device_count() == 1:
        pytest.skip("needs several devices")
    traffic.step(bench := Bench("smoke"))
    row = bench.rows[0]
    assert row["every step, MB"] == pytest.approx(4e-6 * (2 * 784 * 4 + 784 + 4))
    assert row["on some steps, at most, MB"] == 0


def test_tuples_and_branches_are_counted():
    program = """
      %a = (f32[2,3]{1,0}, bf16[]) all-reduce(%x, %y), metadata={op_name="jit(f)/cond/branch_1"}
      %b = s32[5]{0} all-gather-done(%start)
      %c = f32[7]{0} add(%all-reduce.1, %z)
    """
    assert list(traffic.collectives(program)) == [(26, True), (20, False)]
