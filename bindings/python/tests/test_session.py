import asyncio
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

import tindra

DIGITS = Path(__file__).parents[3] / "examples/digits/digits.onnx"
SEVEN = np.load(DIGITS.with_name("seven.npy"))
FOR_EVER = {"turns": np.array(1 << 62), "x": np.float32(1)}
BRIEFLY = {**FOR_EVER, "turns": np.array(2)}


def load(graph, **settings):
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
    model = onnx.parser.parse_model(f"{header} model {graph}")
    return tindra.InferenceSession(model.SerializeToString(), **settings)


def identity(kind):
    return load(f"({kind} x) => ({kind} y) {{ y = Identity(x) }}")


@pytest.fixture
def counter():
    return load("""(int64 turns, float x) => (float y) {
        y = Loop(turns, , x) <body = turn (int64 i, bool go, float a) => (bool on, float b) {
            on = Identity(go)
            b = Sin(a)
        }>
    }""")


def test_what_programs_do_with_onnxruntime_is_accepted():
    options = tindra.SessionOptions()
    options.use_per_session_threads = False
    options.add_session_config_entry("session.load_model_format", "ONNX")
    with pytest.warns(match="session_options"):
        session = tindra.InferenceSession(DIGITS, options, session_options=None)
    session.disable_fallback()
    assert {*session.get_inputs()} == {tindra.NodeArg(**vars(session.get_inputs()[0]))}


def test_outputs_come_in_the_order_asked_for():
    session = tindra.InferenceSession(DIGITS, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_outputs()]
    for everything in (None, []):
        outputs = session.run(everything, {"image": SEVEN})
        assert dict(zip(names, outputs, strict=True))["digit"] == [7]
    digit, probabilities, again = session.run(["digit", "probabilities", "digit"], {"image": SEVEN})
    assert digit == again == probabilities.argmax() and not np.shares_memory(digit, again)


def test_ports_are_described_as_onnxruntime_does():
    assert identity("float[n, 3, ?]").get_inputs() == [
        tindra.NodeArg("x", "tensor(float)", ["n", 3, None])
    ]
    assert identity("seq(uint8[2])").get_outputs()[0].type == "seq(tensor(uint8))"


@pytest.mark.parametrize("kind", ["float", "double", "float16", "int64", "int8", "uint16", "bool"])
def test_every_layout_is_read_in_order_and_not_written(kind):
    session = identity(f"{kind}[a, b]")
    base = (np.arange(12).reshape(3, 4) % 5).astype("float32" if kind == "float" else kind)
    swapped = base.astype(base.dtype.newbyteorder())
    unaligned = np.frombuffer(b"_" + base.tobytes(), base.dtype, offset=1).reshape(3, 4)
    repeated = np.broadcast_to(base[1], (2, 4))
    for x in (base, base.T, base[::-1, ::2], base[:0], swapped, unaligned, repeated, base.tolist()):
        [y] = session.run(None, {"x": x})
        assert y.dtype == base.dtype and np.array_equal(x, y)
        assert y.flags.writeable and not np.shares_memory(x, y)


@pytest.mark.parametrize(
    ("kind", "dtype", "values"),
    [
        ("bfloat16", ml_dtypes.bfloat16, [1.5, -2, 256]),
        ("float8e4m3fn", ml_dtypes.float8_e4m3fn, [1.5, -2, 448]),
        ("int4", ml_dtypes.int4, [-8, 7, -1]),
        ("uint4", ml_dtypes.uint4, [1, 15, 2]),
    ],
)
def test_types_that_numpy_lacks_keep_their_values(kind, dtype, values):
    code = getattr(onnx.TensorProto, kind.upper())
    widen = load(f"({kind}[n] x) => (float[n] y) {{ y = Cast<to = 1>(x) }}")
    narrow = load(f"(float[n] x) => ({kind}[n] y) {{ y = Cast<to = {code}>(x) }}")
    for numbers in (values, []):
        for x in (numbers, np.array(numbers, dtype), np.array(numbers[::-1], dtype)[::-1]):
            assert widen.run(None, {"x": x})[0].tolist() == numbers
        [y] = narrow.run(None, {"x": numbers})
        assert y.dtype == dtype and y.flags.writeable and y.tolist() == numbers


def test_a_number_that_does_not_fit_is_refused():
    for kind, number in [("int4", 8), ("uint4", -1), ("uint8", 256)]:
        with pytest.raises(tindra.InvalidArgument):
            identity(f"{kind}[n]").run(None, {"x": [1, number]})


def test_outputs_have_the_shapes_that_are_declared():
    for length in ("2", "k"):
        graph = f"(float[n] x, int64[{length}] s) => (float[m, 384] y) {{ y = Reshape(x, s) }}"
        assert load(graph).get_outputs()[0].shape == ["m", 384]


def test_a_slow_run_after_quick_ones_skips_no_random_numbers():
    graph = """(int64 turns) => (float[1] drawn, float[1] y) {
        drawn = RandomUniform<seed = 1.0, shape = [1]>()
        y = Loop(turns, , drawn) <body = turn (int64 i, bool go, a) => (bool on, b) {
            on = Identity(go)
            b = Sin(a)
        }>
    }"""

    def draws(slow_turns):
        session = load(graph)
        return [session.run(None, {"turns": n})[0].item() for n in [1] * 50 + [slow_turns, 1]]

    assert draws(300_000) == draws(1)


def test_scalars_strings_sequences_and_maps():
    [y] = identity("int64").run(None, {"x": np.array(16000)})
    assert y.shape == () and y == 16000
    words = ["Zürich", "東京"]
    for x in (words, np.array(words), np.array(words, object), np.char.encode(words, "utf-8")):
        assert identity("string[n]").run(None, {"x": x})[0].tolist() == words
    [y] = identity("seq(int64[n])").run(None, {"x": [np.arange(2), [5]]})
    assert [item.tolist() for item in y] == [[0, 1], [5]]
    session = load("""(map(string, float) x) => (seq(map(int64, float)) y) {
        row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [9, 4]>(row)
    }""")
    [[row]] = session.run(None, {"x": {"b": 2.5}})
    assert list(row.items()) == [(4, 2.5), (9, 0.0)]


@pytest.mark.parametrize(
    "feeds",
    [
        {},
        {"x": np.zeros(2)},
        {"x": np.zeros(3, "f")},
        {"x": ["a", "b"]},
        {"x": [[1], 2]},
        {"x": np.zeros(2, complex)},
        {"x": None},
        {"x": [1, 2], "z": [1]},
    ],
)
def test_bad_inputs_are_named(feeds):
    with pytest.raises(tindra.InvalidArgument, match='"[xz]"'):
        identity("float[2]").run(None, feeds)


def test_bad_models_and_settings_are_refused():
    with pytest.raises(tindra.NoSuchFile):
        tindra.InferenceSession("absent.onnx")
    with pytest.raises(tindra.InvalidProtobuf):
        tindra.InferenceSession(b"<html>")
    with pytest.raises(tindra.Unsupported, match="enable_profiling"):
        tindra.InferenceSession(DIGITS, tindra.SessionOptions(enable_profiling=True))
    with pytest.raises(tindra.Unsupported, match="session.gqa_value_layout"):
        tindra.SessionOptions().add_session_config_entry("session.gqa_value_layout", "1")
    with pytest.warns(match="CUDA"):
        tindra.InferenceSession(DIGITS, providers=[("CUDAExecutionProvider", {})])


@pytest.mark.parametrize("quick_runs", [0, 100])
def test_a_run_can_be_stopped_in_three_ways(counter, quick_runs):
    for _ in range(quick_runs):
        counter.run(None, BRIEFLY)
    with pytest.raises(TimeoutError):
        counter.run(None, FOR_EVER, timeout=0.01)

    # A process that was started in the background ignores Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timers can only fire because the GIL is free.
    threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        counter.run(None, FOR_EVER, timeout=60)
    options = tindra.RunOptions()
    threading.Timer(0.05, setattr, [options, "terminate", True]).start()
    with pytest.raises(tindra.Fail, match="terminate"):
        counter.run(None, FOR_EVER, options, timeout=60)
    assert counter.run(None, BRIEFLY)[0] == pytest.approx(np.sin(np.sin(1)))


def test_an_urgent_run_overtakes_endless_ones(counter):
    async def main():
        bulk = [asyncio.create_task(counter.arun(None, FOR_EVER)) for _ in range(8)]
        await asyncio.sleep(0.01)
        [y] = await counter.arun(None, BRIEFLY, priority=1)
        assert y == pytest.approx(np.sin(np.sin(1))) and not any(task.done() for task in bulk)
        for task in bulk:
            task.cancel()
        await asyncio.wait(bulk)
        # It would never start if they still ran.
        assert await counter.arun(None, BRIEFLY, priority=-1) == [y]

    asyncio.run(main())


def test_concurrent_callers_get_their_own_rows():
    session = load("(float[n, 1] x) => (float[n, 1] y) { y = Neg(x) }", batching=True)
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda n: session.run(None, {"x": [[n]]})[0].item(), range(400))
        assert list(answers) == [-n for n in range(400)]


def test_state_lasts_and_survives_a_failure():
    session = load("(float[1] x, float[1] old) => (float[1] new) { new = Add(x, old) }")
    state = tindra.State({"new": "old"})
    assert session.run(["new"], {"x": [2], "old": [1]}, state=state) == [3]
    earlier = state.copy()
    with pytest.raises(tindra.InvalidArgument):
        session.run(["new"], {"x": [1, 2]}, state=state)
    assert asyncio.run(session.arun(["new"], {"x": [2]}, state=state)) == [5]
    assert session.run(["new"], {"x": [2]}, state=state) == [7]
    assert session.run(["new"], {"x": [1]}, state=earlier) == [4]


def test_a_forked_child_loads_its_own_models():
    session = tindra.InferenceSession(DIGITS)
    session.run(None, {"image": SEVEN})
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(tindra.Fail, match="forked"):
                session.run(None, {"image": SEVEN})
            session = tindra.InferenceSession(DIGITS)
            os._exit(asyncio.run(session.arun(["digit"], {"image": SEVEN}))[0].item())
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_quantizing(tmp_path):
    errors = tindra.quantize(DIGITS, [{"image": SEVEN}], tmp_path / "int8.onnx")
    assert errors["probabilities"] < 0.05
    assert tindra.InferenceSession(tmp_path / "int8.onnx").run(["digit"], {"image": SEVEN}) == [7]


def test_the_backend():
    import tindra.backend

    outputs = tindra.backend.prepare(onnx.load(DIGITS)).run([SEVEN])
    assert outputs["digit"] == [7] and len(outputs) == 2


def test_the_command():
    command = [Path(sys.executable).with_name("tindra"), "run", DIGITS]
    image = f"--input=image={DIGITS.with_name('seven.npy')}"
    assert b"digit: i64[1] = [7]" in subprocess.check_output([*command, image])
    assert subprocess.run([*command, "--nonsense"], capture_output=True).returncode == 2
