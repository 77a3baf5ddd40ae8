"""`reports.jsonl` has lines of public reports, model-labelled.

`wordings.jsonl` and `noise.txt` are model-written, after the messages of well-known programs.
"""

import json
from pathlib import Path

import pytest

from imagebuild.diagnosis.reader import explain_text
from imagebuild.diagnosis.signs import Pattern, Vocabulary, load_signs

HERE = Path(__file__).parent
REPORTS, WORDINGS = (
    [json.loads(line) for line in (HERE / name).read_text("utf-8").splitlines()]
    for name in ("reports.jsonl", "wordings.jsonl")
)
NOISE = (HERE / "noise.txt").read_text("utf-8")
NO_CUDART = "dso_loader.cc:64] Could not load dynamic library 'libcudart.so.11.0'; dlerror: x\n"
NO_KERNEL = "CUDA error: no kernel image is available for execution\n"
MISSING = "{}: cannot open shared object file: No such file or directory"


def causes(text):
    return [finding.cause.value for finding in explain_text(text)]


@pytest.mark.parametrize("report", REPORTS, ids=lambda report: report["source"][19:])
def test_a_public_report_gets_its_cause_first(report):
    assert causes(report["log"])[:1] == ([report["cause"]] if report["cause"] else [])


def test_other_wordings_get_their_cause_first():
    assert [each for each in WORDINGS if causes(each["log"])[:1] != [each["cause"]]] == []


def test_noise_and_the_programs_own_faults_raise_no_alarm():
    assert {line: causes(line) for line in NOISE.splitlines() if causes(line)} == {}
    assert causes(NOISE) == []


def test_an_error_is_found_among_the_noise():
    assert causes(NOISE + MISSING.format("libnccl.so.2") + "\n" + NOISE) == ["nccl-mismatch"]


@pytest.mark.parametrize(
    ("library", "cause"),
    [
        ("libcuda.so.1", "no-gpu-access"),
        ("libnvidia-ml.so.1", "no-gpu-access"),
        ("libcudart.so.12", "cuda-library-missing"),
        ("libnvJitLink.so.12", "cuda-library-missing"),
        ("libcudnn_graph.so.9", "cudnn-mismatch"),
        ("libnccl.so.2", "nccl-mismatch"),
        ("libcurl.so.4", "native-library-path"),
        ("libGL.so.1", "native-library-path"),
        ("libnvinfer.so.10", "native-library-path"),
        ("/opt/app/my_op.so", "native-library-path"),
    ],
)
def test_the_missing_library_decides_the_cause(library, cause):
    assert causes(MISSING.format(library)) == [cause]
    assert causes(f"ImportError: {library}: 无法打开共享对象文件: 没有那个文件或目录") == [cause]


def test_the_library_that_is_missing_counts_and_not_the_one_that_needs_it():
    log = "Could not load library libcudnn_cnn_infer.so.8. Error: " + MISSING.format("libcuda.so")
    assert causes(log) == ["no-gpu-access"]


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("Error 804: forward compatibility was attempted on non supported HW", "driver-too-old"),
        ("Failed to initialize NVML: Driver/library version mismatch", "driver-too-old"),
        ("cudaGetDeviceCount returned 35", "driver-too-old"),
        ("Failed to initialize NVML: Unknown Error", "no-gpu-access"),
        ("unresolvable CDI devices nvidia.com/gpu=all", "no-gpu-access"),
        ("error setting rlimit type 8: operation not permitted", "memlock-too-low"),
        ("unable to write to file </torch_1_2>: No space left on device (28)", "shm-too-small"),
        ("  sl = _multiprocessing.SemLock(\nOSError: No space left on device", "shm-too-small"),
        ("总线错误 (核心已转储)", "shm-too-small"),
        ("AssertionError: Torch not compiled with CUDA enabled", "cpu-build"),
        ("The detected CUDA version (11.8) mismatches the version that was", "cuda-mismatch"),
        ("flash_attn_2_cuda.so: undefined symbol: _ZN3c104cuda9SetDeviceEi", "package-conflict"),
        ("core_avx.so: undefined symbol: _dl_sym, version GLIBC_PRIVATE", "glibc-too-new"),
    ],
)
def test_further_families(log, cause):
    assert causes(log)[0] == cause


def test_the_message_that_names_a_cause_outranks_an_earlier_symptom():
    log = "No CUDA GPUs are available\nError 802: system not yet initialized"
    assert causes(log) == ["fabric-manager", "no-gpu-access"]


def test_a_notice_that_the_program_outlived_is_dropped():
    assert causes(NO_CUDART) == ["cuda-library-missing"]
    assert causes(NO_CUDART + "ResourceExhaustedError: OOM when allocating tensor") == []


def test_a_real_error_is_not_hidden_by_an_earlier_notice_of_the_same_library():
    notice = "Could not load dynamic library 'libcublas.so.11'; " + MISSING.format(
        "libcublas.so.11"
    )
    log = f"{notice}\nImportError: {MISSING.format('libcublas.so.11')}\nKeyError: 'x'"
    (finding,) = explain_text(log)
    assert "Line 2: ImportError" in finding.message


def test_a_symptom_is_marked_as_only_possible():
    (finding,) = explain_text("Bus error (core dumped)")
    assert (finding.severity, finding.message.split()[0]) == ("warning", "Possibly:")
    assert "--shm-size" in finding.remedy


def test_the_prefilter_passes_whatever_a_pattern_matches():
    table, nothing = load_signs(), Pattern("nothing is harmless")
    patterns = [sign.pattern for sign in table.signs] + list(table.circumstances)
    for text in [report["log"].lower().encode() for report in REPORTS + WORDINGS]:
        vocabulary = Vocabulary(text, nothing)
        matching = [pattern for pattern in patterns if pattern.regex.search(text)]
        assert [pattern.source for pattern in matching if not vocabulary.allows(pattern)] == []


def test_every_pattern_is_in_lower_case_and_is_kept_from_a_plain_training_log():
    table = load_signs()
    vocabulary = Vocabulary(b"[rank0]: epoch 1 step 20 loss 0.5 on cuda:0", table.harmless_line)
    for pattern in (sign.pattern for sign in table.signs):
        plain = pattern.source.replace("\\S", "").replace("\\W", "").replace("?P<", "")
        assert plain == plain.lower()
        assert not vocabulary.allows(pattern), pattern.source


def test_a_message_is_found_wherever_it_lies_in_a_long_log():
    filler = "no kernel was fused, and the image is on the device\n" * 100
    for text in (NO_KERNEL + filler, filler + NO_KERNEL + filler, filler + NO_KERNEL):
        assert causes(text) == ["gpu-arch-unsupported"]


def test_searching_around_rare_words_finds_what_a_whole_search_does():
    filler = "step\n" * 1000
    text = filler.join(each["log"] for each in WORDINGS[::4]).lower().encode()
    vocabulary = Vocabulary(text, Pattern("nothing is harmless"))
    for pattern in (sign.pattern for sign in load_signs().signs):
        whole = pattern.regex.finditer(text) if vocabulary.allows(pattern) else ()
        spans = [match.span() for match in vocabulary.matches(pattern)]
        assert spans == [match.span() for match in whole], pattern.source


def test_a_symptom_counts_for_less_in_a_warning_and_for_nothing_with_a_way_round():
    symptom = "this kernel requires compute capability 8.0"
    assert causes(f"Error: {symptom}\nCUDA out of memory") == ["gpu-arch-unsupported"]
    assert causes(f"Warning: {symptom}") == ["gpu-arch-unsupported"]
    assert causes(f"Warning: {symptom}\nCUDA out of memory") == []
    assert causes(f"Error: {symptom}, using the default one") == []


def test_a_dead_worker_points_to_shared_memory_unless_the_log_says_why():
    dead = "RuntimeError: DataLoader worker (pid(s) 25, 26) exited unexpectedly"
    assert causes(dead) == ["shm-too-small"]
    assert causes(f"DataLoader worker (pid 25) is killed by signal: Killed.\n{dead}") == []


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("KeyError: 'getpwuid(): uid not found: 1001'", "unknown-user"),
        ("OSError: No username set in the environment", "unknown-user"),
        ("ModuleNotFoundError: No module named 'pkg_resources'", "setuptools-missing"),
        ("NCCL WARN Bootstrap : no socket interface found", "network-interface"),
        (
            "RuntimeError: Gloo connectFullMesh failed with [pair.cc:144] no error",
            "network-interface",
        ),
        (
            "socketStartConnect: Connect to 10.0.0.2<4> failed : No route to host",
            "network-interface",
        ),
        ("ImportError: Unable to load EGL library", "native-library-path"),
    ],
)
def test_common_faults_of_containers(line, cause):
    assert causes(line) == [cause]


@pytest.mark.parametrize("library", ["libGL.so.1", "libgthread-2.0.so.0", "libxcb.so.1"])
def test_a_graphics_library_has_a_remedy_of_its_own(library):
    [finding] = explain_text(MISSING.format(library))
    assert "opencv-python-headless" in finding.remedy
