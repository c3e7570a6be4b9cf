"""The start-up and metrics checks, on what vLLM 0.35.0 wrote while it served the small GLM on one H200.

The logs are whole, but for their paths; of /metrics, a few families are kept.
A fault is made by changing one thing in a sample.
"""

import json
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from kiln.errors import KilnError
from kiln.formats import server_log, target
from kiln.formats.launch import Launch
from kiln.formats.server_log import Check
from kiln.gate import evidence as evidences
from kiln.gate.gates import fixed_work, long_context, preemption, replay, startup
from kiln.gate.judge import verdict
from kiln.gate.measure import kernel_time
from kiln.gate.measure.api import Reply
from kiln.gate.measure.bench import Result
from kiln.gate.measure.metrics import Gain
from kiln.gate.plan import plan_file as plans
from kiln.gate.report import page as report
from kiln.gate.run import logs
from kiln.gate.side import Side

CAPTURED = evidences.Folder(Path(__file__).parents[2] / "samples" / "vllm-0.35.0")
PLAN = replace(plans.load(None).startup, effects=target.IMPLIED.log)
DEFAULT = CAPTURED.json("default.record.json")
ONE_GPU = ("--tensor-parallel-size=1", "--max-model-len=8192", "--max-num-seqs=16")


def arm(name, args=ONE_GPU):
    env = {"default": DEFAULT["serve"]["env"], "marlin-atomic": {"VLLM_MARLIN_USE_ATOMIC_ADD": "1"}}
    record = DEFAULT | {"arm": name, "serve": DEFAULT["serve"] | {"env": env.get(name, {})}}
    return Side("candidate", "repo@sha256:0", record, Launch(args=args))


def log_of(name):
    return "\n".join(server_log.lines(CAPTURED.text(f"{name}.log")))


def failures(log, candidate, plan=PLAN):
    return {check.name: check.detail for check in startup.check_log(log, candidate, plan) if not check.ok}


@pytest.mark.parametrize("name", ["control", "default", "marlin-atomic", "attention-fp8"])
def test_a_real_start_passes(name):
    assert failures(log_of(name), arm(name)) == {}
    assert logs.faults(log_of(name), PLAN) == []


def test_fp8_experts_need_no_marlin_but_a_drafts_do_not_excuse_the_models():
    said = "\nINFO This image's Marlin is for 4-bit experts, so vLLM chooses the FP8 experts' backend"
    assert (
        said[6:]
        in (Path(server_log.__file__).parents[2] / "kiln_vllm/features/checkpoints/traits.py").read_text()
    )
    log = re.sub(".*Using (Marlin compiled|kiln's SM90 NVFP4).*", "", log_of("default")) + said
    fp8 = re.sub(r"Sm90DecodeExperts \[.*?\]", "TritonExperts", log)
    checks = list(startup.check_log(fp8, arm("default"), PLAN))
    assert [check.name for check in checks if check.ok is False] == []
    assert "VLLM_GLM52_SM90_FUSED_A_GEMM=1 takes effect" in [check.name for check in checks]
    assert "where marlin" in failures(fp8, arm("default"), replace(PLAN, moe_backend="marlin"))["MoE backend"]
    assert "where marlin" in failures(log.replace("Sm90Decode", "Humming"), arm("default"))["MoE backend"]


def test_a_real_tool_call_is_valid():
    call = CAPTURED.json("strict-tool-call.json")
    assert startup.check_tool_call(Reply(call["status"], call["reply"], 0)).ok


def test_a_real_killed_engine_is_a_fault_also_in_a_withheld_log():
    log = CAPTURED.text("engine-killed.log")
    first, second = logs.faults(log, PLAN)
    assert "engine core exited unexpectedly" in first
    assert "EngineDeadError" in second
    kept = logs.withhold(log, PLAN)
    assert len(logs.faults(kept, PLAN)) == 2
    assert "in output_handler" in kept


def test_real_preemptions_are_counted():
    assert preemption.check(Gain.read(CAPTURED, "preempting"), True) == Check("preemptions", False, "2")


def test_a_real_tool_call_that_lacks_its_argument_is_refused():
    call = CAPTURED.json("tool-call.json")
    assert startup.check_tool_call(Reply(call["status"], call["reply"], 0)) == Check(
        "tool call", False, "get_weather({})"
    )


@pytest.mark.parametrize(
    ("name", "unseen"),
    [
        ("default", ["VLLM_GLM52_SM90_FUSED_A_GEMM=1", "VLLM_GLM52_SM90_FUSED_MOE=1"]),
        ("marlin-atomic", ["VLLM_MARLIN_USE_ATOMIC_ADD=1"]),
        ("attention-fp8", ["arm=attention-fp8"]),
    ],
)
def test_an_arm_that_starts_like_the_control_has_not_taken_effect(name, unseen):
    assert list(failures(log_of("control"), arm(name))) == [f"{switch} takes effect" for switch in unseen]


def test_one_rank_is_not_four_and_has_no_fused_all_reduce():
    found = failures(log_of("default"), arm("default", ONE_GPU[1:]))
    assert found["ranks"] == "1 of 4 joined: [0]"
    assert "--tensor-parallel-size=4 VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm takes effect" in found


WARNING = "(Worker_TP1 pid=9) WARNING 12-25 04:05:27 [some_file.py:1] "


@pytest.mark.parametrize(
    "message",
    [
        "VLLM_GLM52_SM90_FUSED_MOE is set, but falling back to Marlin: a reason",
        "FlashInfer kernels are disabled: flashinfer-cubin is not installed",
        "Failed to initialize FlashInfer All Reduce workspace: a reason.",
        "Worker proc VllmWorker-1 died unexpectedly (exit code: -9)",
    ],
)
def test_a_fault_is_found_even_in_a_withheld_log_unless_it_is_allowed(message):
    log, lenient = f"{log_of('control')}\n{WARNING}{message}", replace(PLAN, allow=[re.escape(message)])
    assert logs.faults(log, PLAN) == [WARNING + message]
    assert logs.faults(log, PLAN, private=True) == [f"{WARNING}[withheld] {server_log.fault_in(message)}"]
    assert logs.faults(log, lenient) == logs.faults(log, lenient, private=True) == []


def test_a_withheld_log_keeps_figures_and_loses_requests():
    quoted = [
        "(APIServer pid=1) INFO 12-25 04:05:27 [request_logger.py:1] Request 1: 'zebra is falling back'",
        f'{WARNING}  File "/home/zebra/agent.py", line 1, in main',
        "zebra, on a line of its own",
    ]
    kept = logs.withhold("\n".join([log_of("default"), *quoted]), PLAN)
    assert "zebra" not in kept
    assert logs.faults("\n".join(quoted), PLAN, private=True) == []
    for harmless in ("Avg generation throughput", "Mean acceptance length", "POST /v1/completions"):
        assert kept.count(harmless) == log_of("default").count(harmless) > 0


def test_the_metrics_agree_with_the_load_generators_own_account():
    gain, account = Result.read(CAPTURED, "full").gain, CAPTURED.json("full.json")
    assert gain.requests == account["completed"] == 20
    assert gain.acceptance_percent == pytest.approx(account["spec_decode_acceptance_rate"])
    assert gain.queue_ms == pytest.approx(1000 * (5.956196038 - 5.954132466) / 20)
    assert (gain.preemptions, gain.cached_tokens, gain.restarted) == (0, 0, False)
    assert Result.read(CAPTURED, "full").throughput == pytest.approx(account["output_throughput"])


def test_a_kernel_that_was_launched_early_is_not_charged_for_its_wait():
    events = [
        {"cat": "kernel", "name": "first", "tid": 7, "ts": 0, "dur": 10},
        {"cat": "kernel", "name": "early", "tid": 7, "ts": 4, "dur": 9},
        {"cat": "kernel", "name": "beside", "tid": 8, "ts": 4, "dur": 5},
        {"cat": "cpu_op", "name": "aten::mm", "tid": 1, "ts": 0, "dur": 99},
    ]
    assert kernel_time.kernel_times(events) == {"first": 10, "early": 3, "beside": 5}


@pytest.mark.parametrize(
    ("kernel", "category"),
    [
        ("void marlin_moe_wna16::Marlin<1125899906909960l, 128, 1>(int4 const*)", "experts"),
        ("void kiln::moe::(anonymous namespace)::project<Shape<8>>(kiln::moe::Projection)", "experts"),
        ("void kiln::gemm::(anonymous namespace)::decode_gemm<40>(CUtensorMap_st)", "other GEMMs"),
        ("nvjet_tst_64x8_64x16_4x1_v_bz_TNT", "other GEMMs"),
        (
            "void cutlass::device_kernel<flash::enable_sm90<flash::FlashAttnFwdSm90<cutlass::gemm::X>>>()",
            "attention",
        ),
        ("void deep_gemm::sm90_fp8_paged_mqa_logits<1u, 32u>(unsigned int)", "attention"),
        (
            "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<1>()",
            "collectives",
        ),
        ("ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", "collectives"),
        ("void vllm::fused_add_rms_norm_kernel<c10::BFloat16, 8>(c10::BFloat16*)", "norms"),
        ("kiln::fused::(anonymous namespace)::add_and_norm(kiln::fused::Rows<__nv_bfloat16>)", "norms"),
        ("kiln::fused::(anonymous namespace)::pick_and_activate(kiln::fused::Rows<float>)", "experts"),
        *(
            (f"kiln::fused::(anonymous namespace)::{name}(kiln::fused::Rows<float>)", "attention")
            for name in ("norm_and_cache", "absorb_and_turn", "score_keys<4>", "select_top")
        ),
        ("void flashinfer::sampling::TopPSamplingFromProbKernel<1024u>(float*)", "the rest"),
    ],
)
def test_each_kernel_has_its_category(kernel, category):
    assert kernel_time.category(kernel) == category


def add_to_counter(path, name, amount):
    """To the first of its samples."""
    pattern = rf"^(vllm:{name}{{.*}}) (\S+)$"
    text = re.sub(pattern, lambda m: f"{m[1]} {float(m[2]) + amount}", path.read_text(), count=1, flags=re.M)
    path.write_text(text)


@pytest.fixture
def repeated(tmp_path):
    """Fixed work in which every run, of both sides and at each step, is the captured one."""
    work = {
        "first_token_requests": 0,
        "steps": [10],
        "requests_per_stream": 2,
        "step_requests_per_stream": 2,
        "output_tokens": 64,
    }
    plan = plans.from_table({"fixed-work": work, "agent-loop": {"turns": 0}}, "the plan")
    hardware = {"host": "node", "cpu": "a CPU", "memory_gib": 1, "gpus": []}
    facts = {"channel": "prod", "gates": ["fixed-work"], "plan": asdict(plan), "hardware": hardware}
    evidence = evidences.begin(
        tmp_path, facts | {role: arm(role).to_json() for role in ("control", "candidate")}
    )
    for step, role in fixed_work.starts(plan.fixed_work, 5).items():
        (evidence / step).write_json("step.json", {"role": role, "failure": None})
        (evidence / step).write_text("server.log", "")
        for name in ("full", "step-10"):
            for kind in ("json", "before.prom", "after.prom"):
                (evidence / step).write_text(f"{name}.{kind}", CAPTURED.text(f"full.{kind}"))
    return evidence


def test_fixed_work_compares_all_six_figures_and_the_report_plots_them(repeated):
    judged = verdict.judge(repeated)
    [outcome] = judged.outcomes
    assert outcome.summary.startswith("no worse: throughput")
    metrics = ["throughput", "TPOT", "TTFT", "queue time", "MTP acceptance", "preemptions"]
    assert [row.series.metric for row in outcome.rows] == [*metrics, *metrics, "throughput"]
    page = report.page(repeated, judged)
    assert page.count("<svg") == 3
    assert "<td>throughput, tok/s</td><td>1,351.2</td><td>1,351.2</td><td>+0.0%</td>" in page


@pytest.mark.parametrize(
    ("counter", "amount", "metric"),
    [
        ("num_preemptions_total", 2, "preemptions"),
        ("spec_decode_num_accepted_tokens_total", 1000, None),
        ("request_queue_time_seconds_sum", 1, "queue time"),
    ],
)
def test_the_servers_own_figures_can_make_a_candidate_worse(repeated, counter, amount, metric):
    for path in repeated.path.glob("fixed-work/*-candidate/full.after.prom"):
        add_to_counter(path, counter, amount)
    summary = fixed_work.judge(repeated).summary
    assert summary.startswith(f"worse: {metric}" if metric else "no worse")


@pytest.mark.parametrize(
    ("counter", "amount", "reason"),
    [
        ("request_success_total", 1, "the server finished 21 requests"),
        ("prefix_cache_hits_total", 640, "different amounts from the prefix cache"),
        ("generation_tokens_total", -5000, "the server restarted"),
    ],
)
def test_runs_that_the_server_saw_to_be_unequal_are_not_compared(repeated, counter, amount, reason):
    add_to_counter(repeated.path / "fixed-work/04-control/full.after.prom", counter, amount)
    outcome = fixed_work.judge(repeated)
    assert (outcome.status, outcome.rows) == ("failed", [])
    assert reason in outcome.summary


@pytest.mark.parametrize(
    ("key", "reason"), [("output_lens", "1279 tokens, not 20 x 64"), ("input_lens", "prompt lengths")]
)
def test_runs_with_other_token_counts_are_not_compared(repeated, key, reason):
    path = repeated.path / "fixed-work/03-candidate/full.json"
    result = json.loads(path.read_text())
    result[key][0] -= 1
    path.write_text(json.dumps(result))
    assert reason in fixed_work.judge(repeated).summary


@pytest.mark.parametrize("gate", [replay, long_context])
def test_one_preemption_or_no_counter_fails_the_gate(tmp_path, gate):
    evidence = evidences.Evidence(
        Path(shutil.copytree(CAPTURED.path.parent / "evidence-1", tmp_path / "copy"))
    )
    after = evidence.path / gate.NAME / "candidate" / f"{gate.NAME}.after.prom"
    assert gate.judge(evidence).status == "passed"
    add_to_counter(after, "num_preemptions_total", 1)
    assert gate.judge(evidence).summary == "preemptions: 1"
    for path in after.parent.glob("*.prom"):
        path.write_text("")
    assert gate.judge(evidence).summary == "preemptions: /metrics does not count them"


def test_a_trace_with_no_kernel_is_not_taken_for_an_idle_gpu(tmp_path):
    """That is what PyTorch writes where CUPTI cannot start."""
    (tmp_path / "rank0.1.pt.trace.json").write_text('{"traceEvents": [{"cat": "cpu_op"}]}')
    with pytest.raises(KilnError, match="rank 0 holds no kernel"):
        kernel_time.read_traces(tmp_path)
