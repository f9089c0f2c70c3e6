//! The standard operators of transformers and of their recurrent relatives.

use tindra_ir::op::{Conv, ReduceOp, UnaryOp, Window};
use tindra_ir::{DType, Op};

use super::control::for_each;
use super::heads::{Heads, head_count, merge_heads, repeat_heads, rotate, split_heads};
use super::{Operator, many, one};
use crate::error::{Result, ensure, unsupported};
use crate::import::{Node, Term, list};

pub const TABLE: &[Operator] = &[
    many(
        "Attention",
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale softcap softmax_precision",
        attention,
    )
    .since(23),
    many("CausalConvWithState", "activation dilation", causal_conv).since(27),
    one("FlexAttention", "prob_mod scale score_mod softmax_precision", flex_attention).of("ai.onnx.preview"),
    many("LinearAttention", "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads", linear_attention).since(27),
    one("RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", rotary_embedding).since(23),
];

fn attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let mut operands = [0, 1, 2].map(|index| n.input(index));
    let is_packed = operands[0]
        .rank()
        .map_or(n.has("q_num_heads"), |rank| rank == 3);
    for (x, name) in operands
        .iter_mut()
        .zip(["q_num_heads", "kv_num_heads", "kv_num_heads"])
        .filter(|_| is_packed)
    {
        *x = split_heads(*x, head_count(n, name)?);
    }
    let mut heads = Heads::new(operands, n.float("scale"));
    let mut first_query = n.number(DType::I64, 0.0);
    if n.optional(4).or(n.optional(5)).is_some() {
        heads.prepend(n, n.input(4), n.input(5));
        first_query = n.input(4).size(2);
    }
    let present = [heads.key, heads.value];
    heads.value = heads.value.cast(heads.query.dtype());
    if let Some(mask) = n.optional(3) {
        let hidden = f64::NEG_INFINITY;
        let mask = if mask.dtype() == DType::Bool {
            n.number(heads.query.dtype(), 0.0).when(mask, hidden)
        } else {
            mask
        };
        // From opset 24 on, a mask may stop short of the last keys.
        let lacking = heads.key.size(2) - mask.size(-1);
        let is_whole = n.opset < 24 || lacking.fact().ints() == Some(vec![0]);
        heads.add_to_scores(if is_whole {
            mask
        } else {
            mask.pad(
                n.join(list![0, lacking.max(0)]),
                hidden,
                Some(n.vector(&[-1])),
            )
        });
    }
    if let Some(lengths) = n.optional(6) {
        ensure!(
            n.optional(4).is_none(),
            "it cannot have both past keys and nonpad_kv_seqlen"
        );
        let lengths = lengths.reshape(list![-1, 1, 1, 1]);
        heads.allow_only(heads.key_positions().less(lengths), f64::NEG_INFINITY);
        first_query = lengths - heads.query.size(2);
    }
    let [before, after] =
        ["left_window_size", "right_window_size"].map(|name| n.int(name).filter(|&size| size >= 0));
    heads.limit_window(
        first_query,
        before,
        if n.flag("is_causal", false) {
            Some(0)
        } else {
            after
        },
    );

    let (cap, stage) = (
        n.real("softcap", 0.0),
        n.count("qk_matmul_output_mode").unwrap_or(0),
    );
    ensure!(stage < 4, "qk_matmul_output_mode is {stage}");
    let (y, scores) = match cap > 0.0 || n.wants_from(3) {
        true => {
            let (y, stages) = heads.spelled_out(cap);
            (y, Some(stages[stage].cast(y.dtype())))
        }
        false => (heads.attend(), None),
    };
    Ok([if is_packed { merge_heads(y) } else { y }]
        .into_iter()
        .chain(present)
        .chain(scores)
        .collect())
}

fn flex_attention<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let heads = Heads::new([0, 1, 2].map(|index| n.input(index)), n.float("scale"));
    if !n.has("score_mod") && !n.has("prob_mod") {
        return Ok(heads.attend());
    }
    let modified = |name: &str, x: Term<'a>| -> Result<Term<'a>> {
        let results = if n.has(name) {
            n.inline(name, n.emitter, &[x], &|outer| outer)?
        } else {
            vec![x]
        };
        ensure!(results.len() == 1, "{name} must have one output");
        Ok(results[0])
    };
    let scores = heads.scores();
    let scores = modified(
        "score_mod",
        scores.cast(n.dtype("softmax_precision")?.unwrap_or(scores.dtype())),
    )?;
    Ok(heads.weigh_values(modified(
        "prob_mod",
        scores.apply(Op::Softmax { axis: -1 }, &[]),
    )?))
}

fn rotary_embedding<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.input(0);
    let is_packed = x.known_rank()? == 3;
    let heads = if is_packed {
        split_heads(x, head_count(n, "num_heads")?)
    } else {
        x
    };
    let pairs = n
        .int("rotary_embedding_dim")
        .filter(|&depth| depth != 0)
        .map_or(heads.size(3) / 2, |depth| n.vector(&[depth / 2]));
    let tables = [1, 2].map(|index| n.input(index).with_size(-1, pairs));
    let tables = tables.map(|table| {
        n.optional(3)
            .map_or(table, |positions| table.gather(positions, 0))
    });
    let y = rotate(n, heads, tables, n.flag("interleaved", false));
    Ok(if is_packed { merge_heads(y) } else { y })
}

fn causal_conv<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let (x, weights, dilation) = (n.input(0), n.input(1), n.count("dilation").unwrap_or(1));
    let history = (weights.size(2) - 1) * dilation as i64;
    let past = n.optional(3).map_or_else(
        || x.zeros(list![x.sizes(0, 2), history]),
        |past| past.with_size(2, history),
    );
    let padded = n.concat(&[past, x], 2);
    let mut window = Window::default();
    window.dilations = vec![dilation];
    let y = match weights.fixed_size(0) {
        Some(channels) => padded.apply(
            Op::Conv(Conv::new(window, channels as usize)),
            &[&[weights], n.optional(2).as_slice()].concat(),
        ),
        None => {
            return Err(unsupported!(
                "a number of channels that is not known at load"
            ));
        }
    };
    let is_gated = n.choice(
        "activation",
        &[("none", false), ("silu", true), ("swish", true)],
    )?;
    Ok(vec![
        if is_gated { y.unary(UnaryOp::Silu) } else { y },
        padded.slice(2, x.size(2), i64::MAX),
    ])
}

/// The recurrence, one step at a time, on a state `[batch, heads, key_depth, value_depth]`.
fn linear_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let rules = [
        ("gated_delta", (true, true)),
        ("linear", (false, false)),
        ("gated", (true, false)),
        ("delta", (false, true)),
    ];
    let (decays, corrects) = n.choice("update_rule", &rules)?;
    let (query_heads, key_heads) = (
        head_count(n, "q_num_heads")?,
        head_count(n, "kv_num_heads")?,
    );
    let heads = if n.flag("v_num_heads", false) {
        head_count(n, "v_num_heads")?
    } else {
        key_heads
    };
    let readers = query_heads.max(heads);
    ensure!(
        heads % key_heads == 0 && readers % heads == 0 && readers % query_heads == 0,
        "the numbers of heads do not divide"
    );
    let split = |index: usize, own: i64, wanted: i64| {
        repeat_heads(
            split_heads(n.input(index).widened(), own),
            n.number(DType::I64, wanted as f64),
        )
    };
    let (query, key, value) = (
        split(0, query_heads, readers),
        split(1, key_heads, heads),
        split(2, heads, heads),
    );
    let decay = decays.then(|| split(4, heads, heads).exp());
    let rate = corrects.then(|| n.input(5).widened().transpose(&[0, 2, 1]).unsqueeze(&[3]));
    let state = n.optional(3).map_or_else(
        || key.zeros(list![key.sizes(0, 2), key.size(3), value.size(3)]),
        Term::widened,
    );

    let results = for_each(query.size(2), &[state], &|nest, step, carried| {
        let row = |x: Term<'a>| nest.capture(x).gather(step, 2).unsqueeze(&[2]);
        let column = |x: Term<'a>| nest.capture(x).gather(step, 2).unsqueeze(&[3]);
        let state = decay.map_or(carried[0], |decay| carried[0] * column(decay));
        let written = rate.map_or(row(value), |rate| {
            row(rate) * (row(value) - row(key).matmul(state))
        });
        let state = state + column(key) * written;
        let read = (column(query) * repeat_heads(state, step.number(DType::I64, readers as f64)))
            .reduce(ReduceOp::Sum, &[2], false);
        Ok([state, read]
            .into_iter()
            .chain(n.wants_from(2).then_some(state))
            .collect())
    })?;
    let [state, read, states @ ..] = results.as_slice() else {
        return Ok(results);
    };
    let read = match n.real("scale", 0.0) {
        0.0 => *read / query.size(3).cast(read.dtype()).sqrt(),
        scale => *read * scale,
    };
    let dtype = n.optional(3).unwrap_or(n.input(0)).dtype();
    let states = states
        .iter()
        .map(|states| states.transpose(&[1, 0, 2, 3, 4]).cast(dtype));
    Ok([
        merge_heads(read.transpose(&[1, 2, 0, 3])).cast(n.input(0).dtype()),
        state.cast(dtype),
    ]
    .into_iter()
    .chain(states)
    .collect())
}
