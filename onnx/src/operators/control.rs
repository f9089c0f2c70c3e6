//! Control flow. `Scan` and `SequenceMap` are loops.

use tindra_ir::op::SequenceOp;
use tindra_ir::{DType, Op, Type};

use super::{Operator, many};
use crate::error::{Result, ensure, unsupported};
use crate::import::{Build, Nest, Node, Operand, Term, branch, declared, repeat};

pub const TABLE: &[Operator] = &[
    many("If", "else_branch then_branch", choose),
    many("Loop", "body", iterate),
    many(
        "Scan",
        "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
        scan,
    )
    .but("no `sequence_lens` in opset 8"),
    many("SequenceMap", "body", sequence_map),
];

fn nested<'i, 'a>(
    n: &Node<'_, 'a>,
    name: &str,
    nest: &'i Nest<'a>,
    arguments: &[Term<'i>],
) -> Result<Vec<Term<'i>>> {
    n.inline(name, &nest.emitter, arguments, &|outer| nest.capture(outer))
}

fn choose<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let condition = n.input(0);
    if let (Some(&[holds]), DType::Bool) = (condition.ints().as_deref(), condition.dtype()) {
        return n.inline(
            if holds == 0 {
                "else_branch"
            } else {
                "then_branch"
            },
            n.emitter,
            &[],
            &|outer| outer,
        );
    }
    n.check()?;
    branch(
        condition,
        &n.captured(),
        [
            &|nest, _| nested(n, "then_branch", nest, &[]),
            &|nest, _| nested(n, "else_branch", nest, &[]),
        ],
    )
}

fn iterate<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let carried: Vec<_> = (2..n.input_count()).map(|index| n.input(index)).collect();
    let count = n
        .optional(0)
        .unwrap_or_else(|| i64::MAX.term(n.emitter, DType::I64));
    let only_counts = n.optional(0).is_some() && n.optional(1).is_none();
    let ports = &n.graph("body")?.input;
    let is_vector = |k: usize| {
        let ty = ports
            .get(k)
            .and_then(|port| declared(port.ty.as_ref(), true).ok());
        ty.is_some_and(|ty| ty.shape().is_some_and(|shape| shape.len() == 1))
    };
    repeat(
        count,
        n.optional(1).unwrap_or_else(|| n.number(DType::Bool, 1.0)),
        &carried,
        &|nest, parameters| {
            // Some exporters declare the index and the condition as vectors of one element, and use
            // them so.
            let mut arguments = parameters.to_vec();
            (0..2)
                .filter(|&k| is_vector(k))
                .for_each(|k| arguments[k] = parameters[k].unsqueeze(&[0]));
            let mut results = nested(n, "body", nest, &arguments)?;
            if let Some(condition) = results.first_mut().filter(|_| only_counts) {
                *condition = parameters[1];
            }
            Ok(results)
        },
    )
}

type Step<'f, 'a> =
    &'f dyn for<'i> Fn(&'i Nest<'a>, Term<'i>, &[Term<'i>]) -> Result<Vec<Term<'i>>>;

/// A loop of `count` iterations, whose body takes the index and the carried values.
pub fn for_each<'a>(
    count: Term<'a>,
    carried: &[Term<'a>],
    body: Step<'_, 'a>,
) -> Result<Vec<Term<'a>>> {
    repeat(
        count,
        count.number(DType::Bool, 1.0),
        carried,
        &|nest, parameters| {
            Ok([
                vec![parameters[1]],
                body(nest, parameters[0], &parameters[2..])?,
            ]
            .concat())
        },
    )
}

fn scan<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    if n.opset >= 9 {
        return scan_over(
            n,
            &n.inputs(),
            "scan_input_directions",
            &|nest, arguments| nested(n, "body", nest, arguments),
        );
    }
    if n.optional(0).is_some() {
        return Err(unsupported!("sequence_lens"));
    }
    // Opset 8 scans each entry of a batch.
    let inputs: Vec<_> = (1..n.input_count()).map(|index| n.input(index)).collect();
    for_each(n.input(1).size(0), &[], &|batch, entry, _| {
        let inputs: Vec<_> = inputs
            .iter()
            .map(|&x| batch.capture(x).gather(entry, 0))
            .collect();
        scan_over(n, &inputs, "directions", &|nest, arguments| {
            n.inline("body", &nest.emitter, arguments, &|outer| {
                nest.capture(batch.capture(outer))
            })
        })
    })
}

fn scan_over<'a>(
    n: &Node<'_, '_>,
    inputs: &[Term<'a>],
    directions: &str,
    body: Build<'_, 'a>,
) -> Result<Vec<Term<'a>>> {
    let count = n.required("num_scan_inputs", Node::count);
    ensure!(
        (1..=inputs.len()).contains(&count),
        "it cannot scan {count} of {} inputs",
        inputs.len()
    );
    let (states, scanned) = inputs.split_at(inputs.len() - count);
    let [axis, direction, output_axis, output_direction] = [
        "scan_input_axes",
        directions,
        "scan_output_axes",
        "scan_output_directions",
    ]
    .map(|name| {
        let list = n.ints(name).unwrap_or_default();
        move |k: usize| list.get(k).copied().unwrap_or(0)
    });
    let length = scanned[0].size(axis(0));
    let scanned: Vec<_> = (0..count)
        .map(|k| {
            let x = scanned[k].with_size(axis(k), length);
            if direction(k) == 0 {
                x
            } else {
                x.reversed(axis(k))
            }
        })
        .collect();
    let mut results = for_each(length, states, &|nest, index, states| {
        let slices = (0..count).map(|k| nest.capture(scanned[k]).gather(index, axis(k)));
        body(
            nest,
            &states.iter().copied().chain(slices).collect::<Vec<_>>(),
        )
    })?;
    for (k, stack) in results.iter_mut().skip(states.len()).enumerate() {
        if output_direction(k) != 0 {
            *stack = stack.reversed(0);
        }
        let axis = output_axis(k);
        if axis != 0 {
            let mut order: Vec<usize> = (0..stack.known_rank()? as usize).collect();
            let axis = tindra_ir::op::resolve_axis(axis, order.len())?;
            order[..=axis].rotate_left(1);
            *stack = stack.transpose(&order);
        }
    }
    Ok(results)
}

fn sequence_map<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let mut outputs = Vec::new();
    for port in &n.graph("body")?.output {
        outputs.push(n.apply(
            Op::Sequence(SequenceOp::Construct(
                declared(port.ty.as_ref(), true)?.dtype(),
            )),
            &[],
        ));
    }
    let (inputs, length) = (
        n.inputs(),
        n.input(0).apply(Op::Sequence(SequenceOp::Length), &[]),
    );
    for_each(length, &outputs, &|nest, index, outputs| {
        let element = |&x: &Term<'a>| match x.fact().ty() {
            Type::Tensor(_) => nest.capture(x),
            _ => nest
                .capture(x)
                .apply(Op::Sequence(SequenceOp::At), &[index]),
        };
        let results = nested(
            n,
            "body",
            nest,
            &inputs.iter().map(element).collect::<Vec<_>>(),
        )?;
        Ok(outputs
            .iter()
            .zip(results)
            .map(|(output, x)| output.apply(Op::Sequence(SequenceOp::Insert), &[x]))
            .collect())
    })
}
