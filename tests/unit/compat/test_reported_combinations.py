"""Combinations that people reported, or that a framework's makers document, with their outcome.

The rows of reports.jsonl are model-labelled from the threads that they name. Where a thread does
not give the CUDA of the libraries, the row has one that the build accepts.
"""

import json
from pathlib import Path

import pytest

from imagebuild.compat import spellings
from imagebuild.compat.advice import OPEN, advise
from imagebuild.compat.judge import Verdict
from imagebuild.model.cell import AUTO, Cell, Targets
from imagebuild.model.defaults import DEFAULT_BASE

LINES = Path(__file__).with_name("reports.jsonl").read_text().splitlines()

WORKING = [
    pytest.param(
        {"framework": "torch 2.8.0", "cuda": "12.8", "python": "3.11", "gpu": "RTX 4060"},
        id="an Ada card runs sm_86 code: github.com/debpalash/VoiceStudio/pull/1289",
    ),
    pytest.param(
        {"framework": "tf 2.15.0", "cuda": "12.2", "cudnn": "8.9", "python": "3.11", "gpu": "H100"},
        id="PTX is slow to start, yet runs: github.com/tensorflow/tensorflow/issues/62320",
    ),
    pytest.param(
        {"framework": "jax 0.4.38", "cuda": "12.1", "python": "3.11", "driver": "525.60.13"}
        | {"cudnn": "9.5", "nccl": "2.18.3"},
        id="the bottom of the declared ranges: github.com/jax-ml/jax, docs/installation.md",
    ),
    pytest.param(
        {"framework": "paddle 2.6.1", "cuda": "12.4", "cudnn": "8.9.7"},
        id="a later CUDA minor and cuDNN patch: github.com/lazydog28/mc_auto_boss/issues/102",
    ),
    pytest.param(
        {"framework": "onnxruntime 1.18.1", "cuda": "11.7"},
        id="an earlier CUDA minor: github.com/microsoft/onnxruntime/issues/21769",
    ),
]

FAILING = [
    pytest.param(
        {"framework": "torch 2.8.0", "cuda": "12.8", "python": "3.12", "gpu": "GTX 1080"},
        "gpu-arch-unsupported",
        id="no Pascal code in this build: github.com/pytorch/pytorch/pull/158700",
    ),
    pytest.param(
        {"framework": "torch 2.2.0", "cuda": "12.1", "nccl": "2.18.1"},
        "nccl-mismatch",
        id="symbols of NCCL 2.19 are missing: github.com/vllm-project/vllm/pull/3442",
    ),
    pytest.param(
        {"framework": "paddle 2.6.1", "cuda": "12.4", "cudnn": "9.1"},
        "cudnn-mismatch",
        id="cuDNN 9 under a build for 8: github.com/lazydog28/mc_auto_boss/issues/102",
    ),
    pytest.param(
        {"framework": "onnxruntime 1.19.2", "cuda": "12.1", "cudnn": "8.9"},
        "cudnn-mismatch",
        id="cuDNN 8 under a build for 9: github.com/microsoft/onnxruntime/issues/22198",
    ),
    pytest.param(
        {"framework": "onnxruntime 1.16.3", "cuda": "12.1"},
        "cuda-library-missing",
        id="no build for CUDA 12 before 1.17: github.com/microsoft/onnxruntime/issues/19292",
    ),
    pytest.param(
        {"framework": "tf 2.20.0", "cuda": "12.9", "python": "3.12", "gpu": "RTX 5080"},
        "gpu-arch-unsupported",
        id="its PTX is rejected on RTX 50: github.com/tensorflow/tensorflow/issues/101746",
    ),
    pytest.param(
        {"framework": "onnxruntime 1.27.0", "cuda": "12.8", "python": "3.12"},
        "cuda-library-missing",
        id="it links libcudart.so.13: github.com/ultralytics/ultralytics/pull/24877",
    ),
    pytest.param(
        {"framework": "paddle 3.0.0", "cuda": "11.8", "gpu": "H100"},
        "gpu-arch-unsupported",
        id="no flash attention kernel for Hopper: github.com/PaddlePaddle/PaddleOCR/issues/15814",
    ),
]


@pytest.mark.parametrize("combination", WORKING)
def test_what_worked_is_accepted(judged, combination):
    assert judged(**combination).verdict in (Verdict.OK, Verdict.WARN)


@pytest.mark.parametrize(("combination", "cause"), FAILING)
def test_what_failed_is_refused_for_that_cause(judged, combination, cause):
    judgement = judged(**combination)
    assert judgement.verdict is Verdict.REFUSED
    assert [finding.cause for finding in judgement.errors] == [cause]


def question(report):
    return Cell(
        *spellings.parse_framework(report["framework"]),
        cuda=spellings.parse_cuda(report["cuda"]),
        python=spellings.parse_python(report["python"]) if "python" in report else OPEN,
        cudnn=spellings.parse_cudnn(report.get("cudnn", AUTO)),
        nccl=spellings.parse_nccl(report.get("nccl", AUTO)),
        platform=spellings.parse_platform(report.get("platform", "amd64")),
        base=report.get("base", DEFAULT_BASE),
        targets=Targets((report["gpu"],) if "gpu" in report else (), report.get("driver")),
    )


@pytest.mark.parametrize("report", [json.loads(line) for line in LINES], ids=lambda r: r["source"])
def test_a_report_as_it_was_spelt_gets_its_outcome(report):
    judgement = advise(question(report)).answer
    if report["outcome"] == "works":
        assert judgement.verdict in (Verdict.OK, Verdict.WARN)
    else:
        verdict, cause = report["outcome"].split()
        assert judgement.verdict == verdict
        assert cause in [finding.cause for finding in judgement.errors or judgement.findings]
