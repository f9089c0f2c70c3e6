//! The layers of hybrid models that carry a state of fixed size from step to step.

use tindra_ir::op::{Conv, UnaryOp, Window};
use tindra_ir::{DType, Op};

use super::control::counted_loop;
use super::heads::{head_count, merge_heads, repeat_heads, split_heads};
use crate::error::{Result, ensure, unsupported};
use crate::import::{Node, Term, list};

/// A depthwise convolution over time, whose left padding is the end of the previous input.
pub fn causal_conv<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let ([input, weight], [bias, past_state]) = n.required_and_optional();
    let dilation = n.count("dilation").unwrap_or(1);
    let state_length = (weight.size(2) - 1) * dilation as i64;
    let past_state = match past_state {
        Some(past_state) => past_state.with_size(2, state_length),
        None => input.zeros(list![input.sizes(0, 2), state_length]),
    };
    let padded = n.concat(&[past_state, input], 2);

    let Some(channels) = weight.fixed_size(0) else {
        return Err(unsupported!(
            "a number of channels that is not known at load"
        ));
    };
    let mut window = Window::default();
    window.dilations = vec![dilation];
    let conv = Op::Conv(Conv::new(window, channels as usize));
    let mut output = padded.apply_with_optional(conv, &[weight], bias);
    let is_silu = [("none", false), ("silu", true), ("swish", true)];
    if n.choice("activation", &is_silu)? {
        output = output.unary(UnaryOp::Silu);
    }
    let present_state = padded.slice(2, input.size(2), i64::MAX);
    Ok(vec![output, present_state])
}

pub fn linear_attention<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let query_heads = head_count(n, "q_num_heads")?;
    let key_heads = head_count(n, "kv_num_heads")?;
    let value_heads = if n.flag("v_num_heads", false) {
        head_count(n, "v_num_heads")?
    } else {
        key_heads
    };
    recurrence(n, [query_heads, key_heads, value_heads])
}

/// The recurrence, one step at a time, on a state `[batch, heads, key_depth, value_depth]`.
pub fn recurrence<'a>(
    n: &Node<'_, 'a>,
    [query_heads, key_heads, value_heads]: [i64; 3],
) -> Result<Vec<Term<'a>>> {
    let rules = [
        ("gated_delta", (true, true)),
        ("linear", (false, false)),
        ("gated", (true, false)),
        ("delta", (false, true)),
    ];
    let (is_gated, is_delta) = n.choice("update_rule", &rules)?;

    // There is a state for each head of the values, which several queries may read.
    let output_heads = query_heads.max(value_heads);
    ensure!(
        value_heads % key_heads == 0
            && output_heads % value_heads == 0
            && output_heads % query_heads == 0,
        "the numbers of heads do not divide"
    );

    // Bring the inputs to `[batch, heads, steps, depth]`.
    let [query, key, value, past_state, decay, beta] = n.input_slots();
    let output_dtype = query.required().dtype();
    let state_dtype = past_state.optional().map_or(output_dtype, Term::dtype);
    let split = |x: Term<'a>, own_heads: i64, wanted_heads: i64| {
        let heads = split_heads(x.widened(), own_heads);
        repeat_heads(heads, n.number(DType::I64, wanted_heads as f64))
    };
    let query = split(query.required(), query_heads, output_heads);
    let key = split(key.required(), key_heads, value_heads);
    let value = split(value.required(), value_heads, value_heads);
    let decay = is_gated.then(|| split(decay.required(), value_heads, value_heads).exp());
    let beta = is_delta.then(|| {
        beta.required()
            .widened()
            .transpose(&[0, 2, 1])
            .unsqueeze(&[3])
    });
    let first_state = match past_state.optional() {
        Some(past_state) => past_state.widened(),
        None => key.zeros(list![key.sizes(0, 2), key.size(3), value.size(3)]),
    };

    // Each step decays the state, adds the outer product of key and value, and reads by the query.
    let results = counted_loop(query.size(2), &[first_state], &|body, step, carried| {
        let row = |x: Term<'a>| body.capture(x).gather(step, 2).unsqueeze(&[2]);
        let column = |x: Term<'a>| body.capture(x).gather(step, 2).unsqueeze(&[3]);
        let mut state = carried[0];
        if let Some(decay) = decay {
            state = state * column(decay);
        }
        // The delta rule writes only what the state does not yet give for this key.
        let mut written = row(value);
        if let Some(beta) = beta {
            written = row(beta) * (written - row(key).matmul(state));
        }
        state = state + column(key) * written;

        let by_query = repeat_heads(state, step.number(DType::I64, output_heads as f64));
        let mut results = vec![state, row(query).matmul(by_query).squeeze(&[2])];
        if n.uses_outputs_from(2) {
            results.push(state);
        }
        Ok(results)
    })?;
    // There are no results if the emitter has failed.
    let &[present_state, output, ref all_states @ ..] = results.as_slice() else {
        return Ok(results);
    };

    // Scale the output. The loop stacked the steps along the first axis, so move them back.
    let output = match n.float_or("scale", 0.0) {
        0.0 => output / query.size(3).cast(output.dtype()).sqrt(),
        scale => output * scale,
    };
    let output = merge_heads(output.transpose(&[1, 2, 0, 3])).cast(output_dtype);
    let mut outputs = vec![output, present_state.cast(state_dtype)];
    if let Some(all_states) = all_states.first() {
        outputs.push(all_states.transpose(&[1, 0, 2, 3, 4]).cast(state_dtype));
    }
    Ok(outputs)
}
