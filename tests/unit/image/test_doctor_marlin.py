from kiln.build.gpucode import marlin_of
from kiln_vllm.doctor import marlin
from tests.support.gpucode import library


def test_a_gpu_with_no_marlin_code_is_skipped_unless_one_side_has_some(tmp_path):
    (tmp_path / "a.so").write_bytes(library({"marlin": b"1"}))
    hopper, blackwell = (
        marlin_of({f"{tmp_path}/a.so": tmp_path / "a.so"}, arch) for arch in ("sm_90", "sm_100")
    )
    pairs = [(hopper, hopper), (blackwell, blackwell), (hopper, blackwell), (blackwell, hopper)]
    assert [marlin.check(*pair).status for pair in pairs] == ["ok", "skip", "fail", "fail"]
