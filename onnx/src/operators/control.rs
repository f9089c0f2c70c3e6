//! Control flow. `Scan` and `SequenceMap` are loops.

use tindra_ir::op::{SequenceOp, resolve_axis};
use tindra_ir::{DType, Op, Type};

use super::{Operator, many};
use crate::error::{Result, ensure, unsupported};
use crate::import::{BuildSubgraph, Node, Operand, Subgraph, Term, declared, emit_if, emit_loop};

pub const TABLE: &[Operator] = &[
    many("If", "else_branch then_branch", lower_if).ignoring("else_branch then_branch"),
    many("Loop", "body", lower_loop),
    many(
        "Scan",
        "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes \
         scan_output_directions",
        scan,
    )
    .but("no `sequence_lens` in opset 8"),
    many("SequenceMap", "body", sequence_map),
];

/// Lowers the graph in the attribute `name` into `subgraph`.
fn lower_into<'i, 'a>(
    n: &Node<'_, 'a>,
    name: &str,
    subgraph: &'i Subgraph<'a>,
    arguments: &[Term<'i>],
) -> Result<Vec<Term<'i>>> {
    n.inline(name, &subgraph.emitter, arguments, &|outer| {
        subgraph.capture(outer)
    })
}

fn lower_if<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let cond = n.first_input();
    // If the condition is known, only the branch that is taken is imported.
    if cond.dtype() == DType::Bool
        && let Some(&[holds]) = cond.ints().as_deref()
    {
        let taken = if holds == 0 {
            "else_branch"
        } else {
            "then_branch"
        };
        return n.inline(taken, n.emitter, &[], &|outer| outer);
    }
    n.check()?;
    emit_if(
        cond,
        &n.captured(),
        [
            &|branch, _| lower_into(n, "then_branch", branch, &[]),
            &|branch, _| lower_into(n, "else_branch", branch, &[]),
        ],
    )
}

fn lower_loop<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let ([], [max_trip_count, cond]) = n.required_and_optional();
    let v_initial = n.inputs_from(2);
    // A loop with a count and no condition ignores the condition that its body gives.
    let ignores_condition = max_trip_count.is_some() && cond.is_none();
    let max_trip_count = max_trip_count.unwrap_or_else(|| i64::MAX.term(n.emitter, DType::I64));
    let ports = &n.graph("body")?.input;
    let cond = cond.unwrap_or_else(|| n.number(DType::Bool, 1.0));

    emit_loop(max_trip_count, cond, &v_initial, &|body, parameters| {
        // Some exporters declare the index and the condition as vectors of one element, and use
        // them so.
        let mut arguments = parameters.to_vec();
        for (argument, port) in arguments.iter_mut().zip(ports).take(2) {
            let ty = declared(port.ty.as_ref(), true);
            if ty.is_ok_and(|ty| matches!(ty.shape(), Some([_]))) {
                *argument = argument.unsqueeze(&[0]);
            }
        }
        let mut results = lower_into(n, "body", body, &arguments)?;
        if ignores_condition && let Some(cond_out) = results.first_mut() {
            let cond_in = parameters[1];
            *cond_out = cond_in;
        }
        Ok(results)
    })
}

/// Makes the results of one iteration from its index and the carried values.
type BuildIteration<'f, 'a> =
    &'f dyn for<'i> Fn(&'i Subgraph<'a>, Term<'i>, &[Term<'i>]) -> Result<Vec<Term<'i>>>;

/// A loop of `count` iterations. Each gives the next carried values, and then any to be stacked.
pub fn counted_loop<'a>(
    count: Term<'a>,
    carried: &[Term<'a>],
    iteration: BuildIteration<'_, 'a>,
) -> Result<Vec<Term<'a>>> {
    let always = count.number(DType::Bool, 1.0);
    emit_loop(count, always, carried, &|body, parameters| {
        let index = parameters[0];
        let condition = parameters[1];
        let mut results = vec![condition];
        results.extend(iteration(body, index, &parameters[2..])?);
        Ok(results)
    })
}

fn scan<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    if n.opset >= 9 {
        return scan_over(
            n,
            &n.inputs(),
            "scan_input_directions",
            &|body, arguments| lower_into(n, "body", body, arguments),
        );
    }

    // Opset 8 scans each entry of a batch.
    let [sequence_lens, first_input] = n.input_slots();
    if sequence_lens.is_given() {
        return Err(unsupported!("input \"sequence_lens\""));
    }
    let inputs = n.inputs_from(1);
    let batch_size = first_input.required().size(0);
    counted_loop(batch_size, &[], &|batch_body, entry, _| {
        let entries: Vec<_> = inputs
            .iter()
            .map(|&x| batch_body.capture(x).gather(entry, 0))
            .collect();
        scan_over(n, &entries, "directions", &|body, arguments| {
            n.inline("body", &body.emitter, arguments, &|outer| {
                body.capture(batch_body.capture(outer))
            })
        })
    })
}

/// `inputs` holds the initial states, and then the tensors to be scanned. `directions` names the
/// attribute that says which of those are scanned backwards.
fn scan_over<'a>(
    n: &Node<'_, '_>,
    inputs: &[Term<'a>],
    directions: &str,
    build: BuildSubgraph<'_, 'a>,
) -> Result<Vec<Term<'a>>> {
    let count = n.required("num_scan_inputs", Node::count);
    ensure!(
        (1..=inputs.len()).contains(&count),
        "it cannot scan {count} of {} inputs",
        inputs.len()
    );
    let (states, scan_inputs) = inputs.split_at(inputs.len() - count);

    // These attributes have an entry for each scanned input or output, which defaults to 0.
    let entries_of = |name: &str| {
        let list = n.ints(name).unwrap_or_default();
        move |k: usize| list.get(k).copied().unwrap_or(0)
    };
    let input_axis = entries_of("scan_input_axes");
    let input_direction = entries_of(directions);
    let output_axis = entries_of("scan_output_axes");
    let output_direction = entries_of("scan_output_directions");

    // Make all inputs run forwards, and check that they are equally long.
    let length = scan_inputs[0].size(input_axis(0));
    let mut scanned = Vec::new();
    for (k, x) in scan_inputs.iter().enumerate() {
        let mut x = x.with_size(input_axis(k), length);
        if input_direction(k) != 0 {
            x = x.reversed(input_axis(k));
        }
        scanned.push(x);
    }

    let mut results = counted_loop(length, states, &|body, index, states| {
        let mut arguments = states.to_vec();
        for (k, &x) in scanned.iter().enumerate() {
            arguments.push(body.capture(x).gather(index, input_axis(k)));
        }
        build(body, &arguments)
    })?;

    // The loop stacks its outputs forwards along the first axis.
    for (k, stack) in results.iter_mut().skip(states.len()).enumerate() {
        if output_direction(k) != 0 {
            *stack = stack.reversed(0);
        }
        if output_axis(k) != 0 {
            let rank = stack.known_rank()? as usize;
            let axis = resolve_axis(output_axis(k), rank)?;
            let mut permutation: Vec<usize> = (0..rank).collect();
            permutation[..=axis].rotate_left(1);
            *stack = stack.transpose(&permutation);
        }
    }
    Ok(results)
}

/// A loop that carries the output sequences, and appends to each in every iteration.
fn sequence_map<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let mut empty_outputs = Vec::new();
    for port in &n.graph("body")?.output {
        let dtype = declared(port.ty.as_ref(), true)?.dtype();
        empty_outputs.push(n.apply(Op::Sequence(SequenceOp::Construct(dtype)), &[]));
    }
    let inputs = n.inputs();
    let length = n.first_input().apply(Op::Sequence(SequenceOp::Length), &[]);

    counted_loop(length, &empty_outputs, &|body, index, outputs| {
        // Each iteration gets one element of every sequence, and the whole of every tensor.
        let argument = |&x: &Term<'a>| match x.fact().ty() {
            Type::Tensor(_) => body.capture(x),
            _ => body
                .capture(x)
                .apply(Op::Sequence(SequenceOp::At), &[index]),
        };
        let arguments: Vec<_> = inputs.iter().map(argument).collect();
        let results = lower_into(n, "body", body, &arguments)?;
        let appended = outputs
            .iter()
            .zip(results)
            .map(|(output, x)| output.apply(Op::Sequence(SequenceOp::Insert), &[x]));
        Ok(appended.collect())
    })
}
