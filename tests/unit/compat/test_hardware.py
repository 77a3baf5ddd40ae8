import pytest

from imagebuild.compat.gpus import coverage, find_gpu, hardware_findings
from imagebuild.model.stack import GpuCode, Stack


@pytest.mark.parametrize(
    ("code", "gpu", "expected"),
    [
        ("sm_80", "8.9", "sass"),
        ("sm_86", "8.0", "none"),
        ("sm_86", "9.0", "none"),
        ("sm_100", "12.0", "none"),
        ("sm_80 compute_80", "12.0", "ptx"),
        ("compute_90", "8.9", "none"),
        ("sm_120a", "12.0", "sass"),
        ("sm_120a", "12.1", "none"),
        ("compute_90a", "10.0", "none"),
        ("sm_100f", "10.3", "sass"),
        ("compute_100f", "12.0", "none"),
        ("sm_80 sm_86", "Jetson Orin", "none"),
        ("sm_87", "8.9", "none"),
        ("sm_nonsense compute_", "8.0", "none"),
    ],
)
def test_coverage(code, gpu, expected):
    assert coverage(GpuCode.parse(code), find_gpu(gpu)) == expected


def test_orin_runs_server_code_from_cuda_13_2():
    assert coverage(GpuCode(("80",)), find_gpu("Jetson Orin"), "13.2") == "sass"


def test_labels_alone_are_enough():
    code = GpuCode.parse("sm_70 sm_80 sm_90")
    stack = Stack("torch", "2.8.0", "12.8", "12.8.1", "9.12.0.46", None, "3.12", gpu_code=code)
    assert hardware_findings(stack, [find_gpu("H800")], "570.26") == ()
    [finding] = hardware_findings(stack, [find_gpu("V100")], None)
    assert (finding.cause, finding.severity) == ("gpu-arch-unsupported", "error")
    assert "cuDNN 9.11" in finding.message


def test_empty_labels_give_no_refusal():
    stack = Stack("", "", "", "", "", None, "")
    found = hardware_findings(stack, [find_gpu("V100"), find_gpu("B200")], "580.65.06")
    assert {(finding.cause, finding.severity) for finding in found} == {("no-data", "warning")}
