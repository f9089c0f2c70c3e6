//! Operators that rearrange elements by a pattern.

use tindra_ir::op::ReduceOp;
use tindra_ir::{DType, Op};

use super::spellings::PAD_MODES;
use super::{Operator, many, one};
use crate::error::{Result, ensure, invalid};
use crate::import::{InputSlot, Node, Operand, Term, list};

pub const TABLE: &[Operator] = &[
    one("CenterCropPad", "axes", center_crop_pad),
    one("Concat", "axis", |n| {
        let axis = if n.opset < 4 {
            n.axis(1)
        } else {
            n.required("axis", Node::int)
        };
        n.pass(Op::Concat { axis })
    }),
    one("DepthToSpace", "blocksize mode", depth_to_space),
    one("Expand", "", |n| n.pass(Op::Expand)),
    one("Flatten", "axis", |n| {
        n.pass(Op::Flatten { axis: n.axis(1) })
    }),
    one("Identity", "", |n| Ok(n.first_input())),
    one("Pad", "mode pads value", pad).since(2),
    one("Reshape", "allowzero shape", |n| {
        let [data, shape] = n.input_slots();
        let op = Op::Reshape {
            zero_copies: !n.flag("allowzero", false),
        };
        Ok(data
            .required()
            .apply(op, &[required_list(n, shape, "shape")]))
    }),
    one("Shape", "end start", |n| {
        match (n.int("start").unwrap_or(0), n.int("end")) {
            (0, None) => n.pass(Op::Shape),
            (start, end) => Ok(n.first_input().sizes(start, end.unwrap_or(i64::MAX))),
        }
    }),
    one("Size", "", |n| Ok(n.first_input().shape().product())),
    one("Slice", "axes ends starts", slice),
    one("SpaceToDepth", "blocksize mode", space_to_depth),
    many("Split", "axis num_outputs split", split).since(2),
    one("Squeeze", "axes", squeeze),
    one("Tile", "", |n| n.pass(Op::Tile)).since(6),
    one("Transpose", "perm", |n| {
        n.pass(Op::Transpose(n.counts("perm").unwrap_or_default()))
    }),
    one("Unsqueeze", "axes", |n| {
        let [data, axes] = n.input_slots();
        Ok(data
            .required()
            .apply(Op::Unsqueeze, &[required_list(n, axes, "axes")]))
    }),
];

/// A required list that was an attribute before it became an input.
fn required_list<'a>(n: &Node<'_, 'a>, input: InputSlot<'a>, name: &str) -> Term<'a> {
    n.input_or_ints(input, name)
        .unwrap_or_else(|| n.fail(invalid!("{name:?} is missing")))
}

/// Runtimes read an empty list of axes as no list, and files rely on it.
fn squeeze<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [data, axes] = n.input_slots();
    let data = data.required();
    let axes = n.input_or_ints(axes, "axes");
    let Some(mut axes) = axes.filter(|axes| !axes.is_empty_list()) else {
        return Ok(data.apply(Op::Squeeze, &[]));
    };
    if axes.rank() != Some(0) && axes.fixed_size(0).is_none() {
        // If the list turns out to be empty, every axis of size 1 joins it.
        let is_empty = axes.shape().product().equals(0);
        let is_squeezed = data.shape().equals(1).and(is_empty);
        let implied = is_squeezed.apply(Op::NonZero, &[]);
        axes = n.join(list![axes, implied]);
    }
    Ok(data.apply(Op::Squeeze, &[axes]))
}

pub fn slice<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [data, starts, ends, axes, steps] = n.input_slots();
    let starts = required_list(n, starts, "starts");
    let ends = required_list(n, ends, "ends");
    let mut axes = n.input_or_ints(axes, "axes");
    let steps = steps.optional();
    // The IR's operands have no gaps, so steps need the default axes spelled out.
    if axes.is_none()
        && let Some(steps) = steps
    {
        axes = Some(steps.size(0).range_from(0));
    }
    let mut operands = vec![starts, ends];
    operands.extend(axes);
    operands.extend(steps);
    Ok(data.required().apply(Op::Slice, &operands))
}

fn pad<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [data, pads, constant_value, axes] = n.input_slots();
    let data = data.required();
    let pads = required_list(n, pads, "pads");
    let constant_value = match constant_value.non_empty() {
        Some(value) => value,
        None => n.number(data.dtype(), n.float_or("value", 0.0)),
    };
    let op = Op::Pad(n.choice("mode", PAD_MODES)?);
    Ok(data.apply_with_optional(op, &[pads, constant_value], axes.optional()))
}

/// Pads by half the growth on each side. A negative padding crops.
fn center_crop_pad<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let [input_data, shape] = n.required_inputs();
    let axes = n.ints("axes").map(|axes| n.vector(axes));
    let new_sizes = shape.cast(DType::I64);
    let mut old_sizes = input_data.shape();
    if let Some(axes) = axes {
        old_sizes = old_sizes.gather(axes, 0);
    }
    let growth = new_sizes - old_sizes;
    let before = growth / 2;
    Ok(input_data.pad(n.join(list![before, growth - before]), 0, axes))
}

fn split<'a>(n: &Node<'_, 'a>) -> Result<Vec<Term<'a>>> {
    let [input, split] = n.input_slots();
    let input = input.required();
    let axis = n.axis(0);
    let parts = n.output_count() as i64;
    ensure!(
        parts > 0 && n.int("num_outputs").is_none_or(|count| count == parts),
        "it has {parts} outputs"
    );
    match n.input_or_ints(split, "split") {
        Some(lengths) if !lengths.is_empty_list() => split_by_lengths(n, input, axis, lengths),
        _ => split_evenly(n, input, axis),
    }
}

/// From opset 18 on, the last part may be shorter than the others.
fn split_evenly<'a>(n: &Node<'_, 'a>, x: Term<'a>, axis: i64) -> Result<Vec<Term<'a>>> {
    let parts = n.output_count() as i64;
    ensure!(
        n.opset >= 18 || x.fixed_size(axis).is_none_or(|size| size % parts == 0),
        "axis {axis} of {} does not split into {parts} equal parts",
        x.fact().ty()
    );
    let length = (x.size(axis) + (parts - 1)) / parts;
    let known_length = length.ints();
    let part = |k: i64| match known_length.as_deref() {
        Some(&[length]) => x.slice(axis, k * length, (k + 1) * length),
        _ => x.slice(axis, length * k, length * (k + 1)),
    };
    Ok((0..parts).map(part).collect())
}

fn split_by_lengths<'a>(
    n: &Node<'_, 'a>,
    x: Term<'a>,
    axis: i64,
    lengths: Term<'a>,
) -> Result<Vec<Term<'a>>> {
    let parts = n.output_count() as i64;
    ensure!(
        lengths.fixed_size(0).is_none_or(|count| count == parts),
        "it needs a length for each of {parts} outputs"
    );
    let mut outputs = Vec::new();

    // Known lengths are checked now, and give constant bounds.
    if let (Some(lengths), Some(size)) = (lengths.ints(), x.fixed_size(axis)) {
        let total = lengths.iter().copied().try_fold(0, i64::checked_add);
        ensure!(
            total == Some(size) && lengths.iter().all(|&length| length >= 0),
            "lengths {lengths:?} do not add up to {size}"
        );
        let mut start = 0;
        for length in lengths {
            outputs.push(x.slice(axis, start, start + length));
            start += length;
        }
        return Ok(outputs);
    }

    // Slices clamp, so they would not refuse lengths that do not add up.
    let x = x.with_size(axis, lengths.reduce(ReduceOp::Sum, &[0], false));
    let mut start = n.number(DType::I64, 0.0);
    for k in 0..parts {
        let end = start + lengths.gather(k, 0);
        outputs.push(x.slice(axis, start, end));
        start = end;
    }
    Ok(outputs)
}

/// The side of a block, and whether the channel is the slowest of a block's coordinates.
fn block_layout(n: &Node<'_, '_>) -> Result<(i64, bool)> {
    let side = n.required("blocksize", Node::int);
    ensure!(
        (1..1 << 24).contains(&side),
        "blocksize {side} is out of range"
    );
    Ok((side, n.choice("mode", &[("DCR", false), ("CRD", true)])?))
}

fn depth_to_space<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.first_input();
    let (side, is_channel_first) = block_layout(n)?;
    let [batch, channels, height, width] = [0, 1, 2, 3].map(|axis| x.size(axis));
    let channels = channels / (side * side);
    let blocks = if is_channel_first {
        x.reshape(list![batch, channels, side, side, height, width])
            .transpose(&[0, 1, 4, 2, 5, 3])
    } else {
        x.reshape(list![batch, side, side, channels, height, width])
            .transpose(&[0, 3, 4, 1, 5, 2])
    };
    Ok(blocks.reshape(list![batch, channels, height * side, width * side]))
}

fn space_to_depth<'a>(n: &Node<'_, 'a>) -> Result<Term<'a>> {
    let x = n.first_input();
    let (side, is_channel_first) = block_layout(n)?;
    let batch = x.size(0);
    let channels = x.size(1);
    let height = x.size(2) / side;
    let width = x.size(3) / side;
    let order = if is_channel_first {
        [0, 1, 3, 5, 2, 4]
    } else {
        [0, 3, 5, 1, 2, 4]
    };
    let blocks = x
        .reshape(list![batch, channels, height, side, width, side])
        .transpose(&order);
    Ok(blocks.reshape(list![batch, channels * (side * side), height, width]))
}
